"""Paged decode attention in torch, which never waits for the device.

A lane is one KV head of one row, and its slots are numbered through its blocks in order. A CPU
attends in place to each run of consecutive blocks. Other devices, and a CPU whose runs are short,
gather all blocks and attend to them at once. Each run or block gives a partial result, and a
lane's partial results are merged by their log-sum-exp.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.params import AttentionParams, DecodeCall
from kvsift.attention.torch_prefill import cpu_flash
from kvsift.cache.block_pool import BLOCK_SIZE, Placement, Slab
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints, ranges, starts_of
from kvsift.cache.slots import KVSlots
from kvsift.cache.transfer import to_device

_MASKED = -1e30  # It is finite, so that a wholly masked part gives no NaN.
_SLOTS_WORTH_A_CALL = 96  # Shorter runs are gathered, rather than attended to one by one.


@dataclass
class Run:
    """One strided view of a slab: equally many consecutive slots in each of several lanes."""

    slab: Slab
    first_lane: int
    lanes: int
    start: int
    stride: int
    length: int
    grows: bool
    """Whether new tokens are written at the end of this run."""

    def view(self, tensor: Tensor, step: int) -> Tensor:
        """Returns this run's [lanes, 1, slots, ...] view of one of the slab's tensors."""
        size, width = (self.lanes, 1, self.length + step * self.grows), tensor.stride(0)
        strides = self.stride * width, 0, *tensor.stride()
        return tensor.as_strided(size + tensor.shape[1:], strides, self.start * width)


class Parts(NamedTuple):
    """Says which partial results belong to each lane."""

    of_lane: Tensor  # [rows, heads, max parts]: indices of each lane's partial results
    padding: Tensor  # [rows, heads, max parts], bool


class DecodePlan:
    """Records where one layer's blocks lie for a batch, so that many steps can reuse it."""

    def __init__(self, caches: list[PagedKV], layer: int) -> None:
        tables = [cache.table_of(layer) for cache in caches]
        heads = tables[0].layers[layer]
        self.pool, self._device = tables[0].pool, tables[0].pool.format.device
        self._blocks = np.concatenate([table.blocks_of(layer) for table in tables])
        self._sizes = np.concatenate([table.row_sizes[heads] for table in tables])
        # For each block: its lane, and the number of its first slot within that lane.
        self._lanes = np.repeat(np.arange(len(self._sizes)), self._sizes)
        self._offsets = ranges(0 * self._sizes, self._sizes) * BLOCK_SIZE
        prompt_slots = np.concatenate([table.prompt_slots[heads] for table in tables])
        self._first_slot = prompt_slots - np.concatenate([table.kept[heads] for table in tables])
        self._heads = heads.stop - heads.start
        self._new_slot = prompt_slots + np.repeat([cache.decoded for cache in caches], self._heads)
        lengths = np.repeat([cache.length for cache in caches], self._heads)
        self.positions = to_device(lengths, self._device, torch.int32)

        # A run begins wherever a lane does, or a block does not follow the one before.
        begins = np.r_[True, np.diff(self._blocks) != 1] | (self._offsets == 0)
        self._run_starts = np.flatnonzero(begins)
        self._run_slots = np.diff(np.r_[self._run_starts, len(begins)]) * BLOCK_SIZE
        writing = starts_of(self._sizes) + self._new_slot // BLOCK_SIZE
        run = np.cumsum(begins)[writing] - 1
        ends = self._offsets[self._run_starts[run]] + self._run_slots[run]
        self.steps = int((ends - self._new_slot).min())
        """The plan is valid for this many steps, after which some lane's run is full."""
        slot = to_device(self._new_slot % BLOCK_SIZE, self._device)
        self._writes = [
            (slab.slots, lanes, blocks * BLOCK_SIZE + (slot if lanes is None else slot[lanes]))
            for slab, lanes, blocks in self.pool.locate(self._blocks[writing])
        ]

    def write(self, keys: Tensor, values: Tensor, step: int) -> None:
        """Stores the [lanes, dim] keys and values of the new tokens."""
        format, positions = self.pool.format, self.positions + step
        if format.bits:
            new = KVSlots(keys, values, positions).quantised(format.bits)
        else:
            new = KVSlots(keys.to(format.dtype), values.to(format.dtype), positions)
        for slots, lanes, first in self._writes:
            slots.write(first + step, new if lanes is None else new.select(lanes))

    @cached_property
    def runs(self) -> tuple[list[Run], Parts | None]:
        """The runs, and the `Parts` that merge them (None if each lane is a single run)."""
        lanes, offsets = self._lanes[self._run_starts], self._offsets[self._run_starts]
        skipped = np.where(offsets == 0, self._first_slot[lanes], 0)
        reach = self._new_slot[lanes] + 1 - offsets  # It counts slots up to the new token's.
        lengths = np.minimum(reach, self._run_slots) - skipped
        slabs, slab_indices, blocks_in_slab = self.pool.find(self._blocks[self._run_starts])
        starts = blocks_in_slab * BLOCK_SIZE + skipped
        columns = lanes, slab_indices, starts, lengths, reach <= self._run_slots
        # Order all lanes' first runs, then their second ones, so that runs that can merge adjoin.
        order = np.lexsort((lanes, np.arange(len(lanes)) - np.searchsorted(lanes, lanes)))
        order = order[reach[order] > 0]
        runs: list[Run] = []
        for lane, slab, start, length, grows in np.stack(columns, axis=1)[order].tolist():
            run = Run(slabs[slab], lane, 1, start, 0, length, bool(grows))
            if not (runs and _extend(runs[-1], run)):
                runs.append(run)
        return runs, None if len(order) == len(self._sizes) else self._parts(lanes[order])

    @cached_property
    def slots_per_run(self) -> float:
        return float((self._new_slot - self._first_slot).sum()) / len(self.runs[0])

    @cached_property
    def pages(self) -> tuple[list[Placement], Tensor, Tensor, Parts]:
        """The blocks' placements and lanes, the step that fills each slot, and their `Parts`."""
        slots = self._offsets[:, None] + np.arange(BLOCK_SIZE)
        unused = slots < self._first_slot[self._lanes, None]
        first_step = np.where(unused, self.steps, slots - self._new_slot[self._lanes, None])
        lanes, steps = (to_device(part, self._device) for part in (self._lanes, first_step))
        return self.pool.locate(self._blocks), lanes, steps, self._parts(self._lanes)

    def _parts(self, lanes: Ints) -> Parts:
        counts, by_lane = np.bincount(lanes), np.argsort(lanes, kind="stable")
        nth, shape = np.arange(counts.max()), (-1, self._heads, 1)
        padding = nth >= counts.reshape(shape)
        # Padding repeats the lane's first part, so that a NaN in another lane cannot reach it.
        of_lane = by_lane[starts_of(counts).reshape(shape) + np.where(padding, 0, nth)]
        return Parts(to_device(of_lane, self._device), to_device(padding, self._device, torch.bool))


def _extend(run: Run, other: Run) -> bool:
    """Adds the lane of `other` to `run` if one view can cover both. Returns whether it did."""
    stride = other.start - run.start if run.lanes == 1 else run.stride
    alike = run.slab is other.slab and (run.length, run.grows) == (other.length, other.grows)
    follows = other.first_lane == run.first_lane + run.lanes
    if not (alike and follows and stride >= 0 and other.start == run.start + run.lanes * stride):
        return False
    run.lanes, run.stride = run.lanes + 1, stride
    return True


def _plan_for(caches: list[PagedKV], layer: int) -> tuple[DecodePlan, int]:
    """Returns the batch's plan, and how many steps ago it was made."""
    first = caches[0]
    planned_batch, planned_length, plan = first.plans.get(layer, (None, 0, None))
    # A plan is valid only for the same block tables, if all their sequences advanced together.
    batch = [(cache.version, cache.length - first.length) for cache in caches]
    if planned_batch == batch and 0 <= (step := first.length - planned_length) < plan.steps:
        return plan, step
    plan = DecodePlan(caches, layer)
    first.plans[layer] = batch, first.length, plan
    return plan, 0


def attend(call: DecodeCall) -> Tensor:
    query, key, value, params, metadata, layer = call
    rows = len(metadata.caches)
    if rows < len(query):
        output = attend(call._replace(query=query[:rows], key=key[:rows], value=value[:rows]))
        return F.pad(output, (0, 0, 0, 0, 0, 0, 0, len(query) - rows))
    plan, step = _plan_for(metadata.caches, layer)
    plan.write(key[:, :, 0].flatten(0, 1), value[:, :, 0].flatten(0, 1), step)
    # A group's query heads go in the token dimension, so that keys need not be repeated.
    queries = query.reshape(rows * key.shape[1], 1, -1, query.shape[-1])
    can_fuse = query.is_cpu and params.fusable and key.shape[-1] == value.shape[-1]
    if can_fuse and plan.slots_per_run >= _SLOTS_WORTH_A_CALL:
        output = _run_by_run(queries, plan, step, params)
    else:
        with torch.autocast(query.device.type, enabled=False):  # In 16 bits q·k can overflow.
            output = _all_blocks(queries[:, 0], plan, step, params)
    return output.to(query.dtype).reshape(rows, 1, query.shape[1], -1)


def _run_by_run(queries: Tensor, plan: DecodePlan, step: int, params: AttentionParams) -> Tensor:
    (runs, parts), format = plan.runs, plan.pool.format
    if not format.bits:
        queries = queries.to(format.dtype)
    results = []
    for run in runs:
        slots, lanes = run.slab.slots, slice(run.first_lane, run.first_lane + run.lanes)
        if format.bits:
            stored = slots.map(lambda part, run=run: run.view(part, step))  # type: ignore[misc]
            keys, values = stored.dequantised(queries.dtype)[:2]
        else:
            keys, values = run.view(slots.keys, step), run.view(slots.values, step)
        mask = None
        if params.window is not None:
            query_positions = plan.positions[lanes, None, None] + step
            visible = params.within_window(query_positions, run.view(slots.positions, step))
            masked = max(_MASKED, torch.finfo(queries.dtype).min)
            mask = (~visible[:, None] * masked).to(queries.dtype)
        results.append(cpu_flash(queries[lanes], keys, values, attn_mask=mask, scale=params.scale))
    outputs = results[0][0] if len(runs) == 1 else torch.cat([output for output, _ in results])
    if parts is None:
        return outputs
    lses = torch.cat([lse for _, lse in results])
    return _merged(outputs[:, 0], lses[:, 0], parts, params)


def _all_blocks(queries: Tensor, plan: DecodePlan, step: int, params: AttentionParams) -> Tensor:
    placements, lanes, first_step, parts = plan.pages
    keys, values, key_positions, _ = plan.pool.read(placements).dequantised(queries.dtype)
    values = values if values.shape[-1] else keys
    visible = first_step <= step  # [blocks, slots]
    if params.window is not None:
        visible &= params.within_window(plan.positions[lanes, None] + step, key_positions)
    logits = params.capped((queries.float() * params.scale)[lanes] @ keys.float().mT)
    logits = logits.where(visible[:, None], _MASKED)  # [blocks, group, slots]
    # An unused slot may hold anything, and a NaN would survive a weight of 0.
    outputs = logits.softmax(dim=-1) @ values.float().masked_fill_(~visible[..., None], 0)
    return _merged(outputs, logits.logsumexp(dim=-1), parts, params)


def _merged(outputs: Tensor, lses: Tensor, parts: Parts, params: AttentionParams) -> Tensor:
    """Merges [parts, group, dim] outputs by their [parts, group] log-sum-exps, lane by lane."""
    lses = lses[parts.of_lane].masked_fill_(parts.padding[..., None], _MASKED).mT
    shares = params.softmax(lses.unsqueeze(-2)).view_as(lses)
    return (shares.mT[..., None] * outputs[parts.of_lane]).sum(dim=2)
