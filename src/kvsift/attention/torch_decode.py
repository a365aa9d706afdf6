"""Decode attention over blocks in torch, with no wait for the device.

A CPU attends to each run of consecutive blocks where it lies. Elsewhere, and where runs are short,
the blocks are gathered and attended to all at once. Either way the parts of a head are merged by
their log-sum-exp.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.decode_plan import DecodePlan, Parts, plan_for
from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import cpu_flash
from kvsift.cache.paged import PagedKV

_HIDDEN = -1e30  # Finite, so that a wholly masked part gives no NaN.
_SLOTS_WORTH_A_CALL = 96


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    caches: list[PagedKV],
    layer: int,
) -> Tensor:
    rows, heads = len(caches), key.shape[1]
    if rows < len(query):
        output = attend(query[:rows], key[:rows], value[:rows], params, caches, layer)
        return F.pad(output, (0, 0, 0, 0, 0, 0, 0, len(query) - rows))
    plan, step = plan_for(caches, layer)
    lanes = rows * heads
    positions = plan.write(key[:, :, 0].flatten(0, 1), value[:, :, 0].flatten(0, 1), step)
    # A group's query heads stand where the tokens would, so keys are never expanded.
    queries = query.reshape(lanes, 1, -1, query.shape[-1])
    fuses = query.is_cpu and params.fusable and key.shape[-1] == value.shape[-1]
    if fuses and plan.slots_per_run >= _SLOTS_WORTH_A_CALL:
        output = _run_by_run(queries, positions, plan, step, params, heads)
    else:
        with torch.autocast(query.device.type, enabled=False):  # In 16 bits q·k can overflow.
            output = _all_blocks(queries[:, 0], positions, plan, step, params, heads)
    return output.to(query.dtype).reshape(rows, 1, query.shape[1], -1)


def _run_by_run(
    queries: Tensor, now: Tensor, plan: DecodePlan, step: int, params: AttentionParams, heads: int
) -> Tensor:
    (runs, parts), format = plan.runs, plan.pool.format
    if not format.bits:
        queries = queries.to(format.dtype)
    results = []
    for run in runs:
        slots, lanes = run.slab.slots, slice(run.first_lane, run.first_lane + run.lanes)
        if format.bits:
            seen = slots.map(lambda part, run=run: run.view(part, step))  # type: ignore[misc]
            keys, values = seen.dequantised(queries.dtype)[:2]
        else:
            keys, values = run.view(slots.keys, step), run.view(slots.values, step)
        mask = None
        if params.window is not None:
            seen_by = params.within_window(now[lanes, None, None], run.view(slots.positions, step))
            hidden = max(_HIDDEN, torch.finfo(queries.dtype).min)
            mask = (~seen_by[:, None] * hidden).to(queries.dtype)
        results.append(cpu_flash(queries[lanes], keys, values, attn_mask=mask, scale=params.scale))
    outputs = results[0][0] if len(runs) == 1 else torch.cat([output for output, _ in results])
    if parts is None:
        return outputs
    return _merged(
        outputs[:, 0], torch.cat([lse for _, lse in results])[:, 0], parts, params, heads
    )


def _all_blocks(
    queries: Tensor, now: Tensor, plan: DecodePlan, step: int, params: AttentionParams, heads: int
) -> Tensor:
    placements, lanes, first_step, parts = plan.pages
    keys, values, positions, _ = plan.pool.read(placements).dequantised(queries.dtype)
    values = values if values.shape[-1] else keys
    visible = first_step <= step  # [blocks, slots]
    if params.window is not None:
        visible &= params.within_window(now[lanes, None], positions)
    logits = params.capped((queries.float() * params.scale)[lanes] @ keys.float().mT)
    logits = logits.where(visible[:, None], _HIDDEN)  # [blocks, group, slots]
    # An unused slot may hold anything, and a NaN would survive a weight of 0.
    outputs = logits.softmax(dim=-1) @ values.float().masked_fill_(~visible[..., None], 0)
    return _merged(outputs, logits.logsumexp(dim=-1), parts, params, heads)


def _merged(
    outputs: Tensor, lses: Tensor, parts: Parts, params: AttentionParams, heads: int
) -> Tensor:
    """[parts, group, dim] and [parts, group] -> [lanes, group, dim]"""
    lses = lses[parts.of_lane].masked_fill_(parts.padding[..., None], _HIDDEN).mT
    shares = params.softmax(lses.unflatten(0, (-1, heads)).unsqueeze(-2)).view_as(lses)
    return (shares.mT[..., None] * outputs[parts.of_lane]).sum(dim=1)
