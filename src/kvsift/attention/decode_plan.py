"""Where one layer's blocks lie for a batch, worked out once for many of the torch backend's steps.

A lane is one KV head of one row. Its slots are numbered through its blocks in order.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.block_pool import BLOCK_SIZE, Placement, Slab
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints, ranges, starts_of
from kvsift.cache.slots import KVSlots
from kvsift.cache.transfer import to_device


@dataclass
class Run:
    """Consecutive slots in each of some neighbouring lanes, which one strided view covers."""

    slab: Slab
    first_lane: int
    lanes: int
    start: int
    stride: int
    length: int
    grows: bool
    """Whether the new tokens are written at its end."""

    def view(self, tensor: Tensor, step: int) -> Tensor:
        """One of the slab's tensors -> [lanes, 1, slots, ...]"""
        size, width = (self.lanes, 1, self.length + step * self.grows), tensor.stride(0)
        strides = self.stride * width, 0, *tensor.stride()
        return tensor.as_strided(size + tensor.shape[1:], strides, self.start * width)


class Parts(NamedTuple):
    """How partial results, each over some slots of one lane, are merged."""

    of_lane: Tensor  # [lanes, most parts]: each lane's parts
    padding: Tensor  # [lanes, most parts], bool


class Pages(NamedTuple):
    """Every block of every lane, as a part."""

    placements: list[Placement]
    lanes: Tensor  # [blocks]
    first_step: Tensor  # [blocks, BLOCK_SIZE]: the step from which each slot holds a token
    parts: Parts


class DecodePlan:
    def __init__(self, caches: list[PagedKV], layer: int) -> None:
        tables = [cache.table_of(layer) for cache in caches]
        heads = tables[0].layers[layer]
        self.pool, self._device = tables[0].pool, tables[0].pool.format.device
        self._blocks = np.concatenate([table.blocks_of(layer) for table in tables])
        self._sizes = np.concatenate([table.row_sizes[heads] for table in tables])
        self._lanes = np.repeat(np.arange(len(self._sizes)), self._sizes)  # Of each block.
        self._offsets = ranges(0 * self._sizes, self._sizes) * BLOCK_SIZE  # Within its lane.
        prompt_slots = np.concatenate([table.prompt_slots[heads] for table in tables])
        self._first = prompt_slots - np.concatenate([table.kept[heads] for table in tables])
        count = heads.stop - heads.start
        self._new = prompt_slots + np.repeat([cache.decoded for cache in caches], count)
        self._positions = to_device(
            np.repeat([cache.length for cache in caches], count), self._device, torch.int32
        )

        # A run begins wherever a lane does, or a block does not follow the one before.
        begins = np.r_[True, np.diff(self._blocks) != 1] | (self._offsets == 0)
        self._run_firsts = np.flatnonzero(begins)
        self._run_slots = np.diff(np.r_[self._run_firsts, len(begins)]) * BLOCK_SIZE
        writing = starts_of(self._sizes) + self._new // BLOCK_SIZE
        run = np.cumsum(begins)[writing] - 1
        ends = self._offsets[self._run_firsts[run]] + self._run_slots[run]
        self.steps = int((ends - self._new).min())
        """It holds until some lane's new token leaves its run."""
        within = to_device(self._new % BLOCK_SIZE, self._device)
        self._writes = [
            (slab.slots, among, blocks * BLOCK_SIZE + (within if among is None else within[among]))
            for slab, among, blocks in self.pool.locate(self._blocks[writing])
        ]

    def write(self, keys: Tensor, values: Tensor, step: int) -> Tensor:
        """Store the [lanes, dim] new tokens, and return their [lanes] positions."""
        format, positions = self.pool.format, self._positions + step
        if format.bits:
            new = KVSlots(keys, values, positions).quantised(format.bits)
        else:
            new = KVSlots(keys.to(format.dtype), values.to(format.dtype), positions)
        for slots, lanes, first in self._writes:
            slots.write(first + step, new if lanes is None else new.select(lanes))
        return positions

    @cached_property
    def runs(self) -> tuple[list[Run], Parts | None]:
        """With no parts where each lane is one run, and the runs are in the lanes' order."""
        lanes, offsets = self._lanes[self._run_firsts], self._offsets[self._run_firsts]
        skipped = np.where(offsets == 0, self._first[lanes], 0)
        reach = self._new[lanes] + 1 - offsets
        lengths = np.minimum(reach, self._run_slots) - skipped
        slabs, owners, within = self.pool.find(self._blocks[self._run_firsts])
        columns = lanes, owners, within * BLOCK_SIZE + skipped, lengths, reach <= self._run_slots
        # Every lane's first run, then every second one, and so on: like runs are then neighbours.
        order = np.lexsort((lanes, np.arange(len(lanes)) - np.searchsorted(lanes, lanes)))
        order = order[reach[order] > 0]
        runs: list[Run] = []
        for lane, owner, start, length, grows in np.stack(columns, axis=1)[order].tolist():
            run = Run(slabs[owner], lane, 1, start, 0, length, bool(grows))
            if not (runs and _extend(runs[-1], run)):
                runs.append(run)
        return runs, None if len(order) == len(self._sizes) else self._parts(lanes[order])

    @cached_property
    def slots_per_run(self) -> float:
        return float((self._new - self._first).sum()) / len(self.runs[0])

    @cached_property
    def pages(self) -> Pages:
        slots = self._offsets[:, None] + np.arange(BLOCK_SIZE)
        unused = slots < self._first[self._lanes, None]
        first_step = np.where(unused, self.steps, slots - self._new[self._lanes, None])
        lanes, steps = (to_device(part, self._device) for part in (self._lanes, first_step))
        return Pages(self.pool.locate(self._blocks), lanes, steps, self._parts(self._lanes))

    def _parts(self, lanes: Ints) -> Parts:
        counts, by_lane = np.bincount(lanes), np.argsort(lanes, kind="stable")
        nth = np.arange(counts.max())
        padding = nth >= counts[:, None]
        # A lane pads with its own first part, so that another's NaN cannot reach it.
        of_lane = by_lane[starts_of(counts)[:, None] + np.where(padding, 0, nth)]
        return Parts(to_device(of_lane, self._device), to_device(padding, self._device, torch.bool))


def _extend(run: Run, next: Run) -> bool:
    """Add the next lane to `run` if one view can cover both."""
    stride = next.start - run.start if run.lanes == 1 else run.stride
    alike = run.slab is next.slab and (run.length, run.grows) == (next.length, next.grows)
    follows = next.first_lane == run.first_lane + run.lanes
    if not (alike and follows and stride >= 0 and next.start == run.start + run.lanes * stride):
        return False
    run.lanes, run.stride = run.lanes + 1, stride
    return True


def plan_for(caches: list[PagedKV], layer: int) -> tuple[DecodePlan, int]:
    """The batch's plan, and how many steps ago it was made."""
    first = caches[0]
    known = first.plans.get(layer)
    # A plan is for these very tables, all of whose sequences have advanced together.
    batch = [(cache.version, cache.length - first.length) for cache in caches]
    if known is None or known[0] != batch or not 0 <= first.length - known[1] < known[2].steps:
        known = first.plans[layer] = batch, first.length, DecodePlan(caches, layer)
    return known[2], first.length - known[1]
