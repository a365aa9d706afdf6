"""Attention for one new token in each row: fixed shapes, writes in place, no wait on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.block_pool import PAGE, Pages, PageTable, Run
from kvsift.cache.codec import encoded, restored

_HIDDEN = torch.finfo(torch.float32).min  # Finite, so that a wholly hidden page gives no NaN.
_SLOTS_WORTH_A_CALL = 128


def attend_step(
    query: Tensor, key: Tensor, value: Tensor, now: Tensor, pages: Pages, rule: AttentionParams
) -> Tensor:
    """Store the token, then attend. Returns [rows, 1, query heads, dim].

    query is [rows, query heads, 1, dim]; key and value are [rows, heads, 1, dim]; now is [rows],
    int32: the token's position.
    """
    rows, heads = key.shape[:2]
    lanes = rows * heads
    now = now[:, None].expand(rows, heads).reshape(lanes)
    key, value = key.reshape(lanes, -1), value.reshape(lanes, -1)
    slots, widened = pages.offsets + now, pages.keys.dtype == torch.int8
    if widened:
        _store(pages, slots, encoded(key), encoded(value), now)
        pages = pages._replace(
            keys=restored(pages.keys, query.dtype), values=restored(pages.values, query.dtype)
        )
    else:
        _store(pages, slots, key, value, now)
    # A group's query heads stand where the tokens would, so keys are never expanded.
    queries = query.reshape(lanes, -1, query.shape[-1])
    if pages.table is not None and _runs_are_long(pages, pages.table, rule):
        alone = None if widened or rule.window else slots
        output = _run_by_run(queries, now, pages, pages.table, rule, alone)
    elif pages.table is not None:
        output = _across_pages(queries, now, pages, pages.table, rule, heads)
    elif rule.fusable and not _compiling_for_cpu(query):
        visible = rule.visible(now[:, None], pages.positions)[:, None, None]
        output = F.scaled_dot_product_attention(
            queries[:, None], pages.keys[:, None], pages.values[:, None], visible, scale=rule.scale
        )
    else:
        weights = _softmax(_logits(queries, now, pages, rule), rule, heads)
        output = _mix(weights, pages.values)
    return output.reshape(rows, 1, query.shape[1], -1)


def _compiling_for_cpu(query: Tensor) -> bool:
    return torch.compiler.is_compiling() and query.device.type == "cpu"


# Compiled for a CPU, the two products are written as reductions. Those join the layer's one kernel,
# where a matrix product would split it to call BLAS, and a group's fuse into one pass over memory.


def _dot(queries: Tensor, keys: Tensor) -> Tensor:
    """[pages, group, dim] and [pages, slots, dim] -> [pages, group, slots]"""
    if not _compiling_for_cpu(queries):
        return queries @ keys.mT
    return torch.stack([(q[:, None] * keys).sum(dim=-1) for q in queries.float().unbind(1)], dim=1)


def _mix(weights: Tensor, values: Tensor) -> Tensor:
    """[pages, group, slots], float32, and [pages, slots, dim] -> [pages, group, dim]"""
    if not _compiling_for_cpu(weights):
        return weights.to(values.dtype) @ values
    # A few slots at a time, so that the values are read in the order in which they lie.
    runs = values.unflatten(1, (-1, PAGE))
    members = computed_once(weights).unflatten(2, (-1, PAGE)).unbind(1)
    mixed = [(member[..., None] * runs).sum(dim=2).sum(dim=1) for member in members]
    return torch.stack(mixed, dim=1).to(values.dtype)


def computed_once(tensor: Tensor) -> Tensor:
    """Makes the compiler store a tensor that it would otherwise recompute inside a reduction."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def _store(pages: Pages, slots: Tensor, keys: Tensor, values: Tensor, now: Tensor) -> None:
    for part, new in ((pages.keys, keys), (pages.values, values), (pages.positions, now)):
        part.flatten(0, 1).index_copy_(0, slots, new.to(part.dtype))


def _logits(queries: Tensor, now: Tensor, pages: Pages, rule: AttentionParams) -> Tensor:
    """[pages, group, dim] queries at [pages] positions -> [pages, group, slots], masked."""
    logits = rule.capped(_dot(queries * rule.scale, pages.keys))
    return logits.where(rule.visible(now[:, None], pages.positions)[:, None], _HIDDEN)


def _softmax(logits: Tensor, rule: AttentionParams, heads: int) -> Tensor:
    """[lanes, group, n] -> the same shape."""
    return rule.softmax(logits.unflatten(0, (-1, heads)).unsqueeze(-2)).view_as(logits)


def _runs_are_long(pages: Pages, table: PageTable, rule: AttentionParams) -> bool:
    """Uncompiled on a CPU, a few fused calls beat many small products."""
    if torch.compiler.is_compiling() or not (rule.fusable and pages.keys.is_cpu):
        return False
    return pages.positions.numel() >= _SLOTS_WORTH_A_CALL * len(table.runs.shapes)


def _run_by_run(
    queries: Tensor,
    now: Tensor,
    pages: Pages,
    table: PageTable,
    rule: AttentionParams,
    slots: Tensor | None,
) -> Tensor:
    """`slots` are the new token's, if nothing else in `pages` has changed since the last step."""
    runs = table.runs
    if slots is not None and runs.mask is not None:
        runs.mask.index_fill_(0, slots, 0)
        views = runs.views
    else:
        visible = rule.visible(now[table.owners, None], pages.positions).flatten()
        mask = queries.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        views = _runs_of(pages, mask, runs.shapes)
        if slots is not None:
            runs.views, runs.mask = views, mask
    own_queries = queries[:, None].split_with_sizes([lanes for lanes, _ in runs.shapes])
    pairs = zip(own_queries, views, strict=True)
    return torch.cat(
        [F.scaled_dot_product_attention(q, *run, scale=rule.scale) for q, run in pairs]
    )


def _runs_of(pages: Pages, mask: Tensor, shapes: tuple[tuple[int, int], ...]) -> list[Run]:
    sizes = [lanes * slots for lanes, slots in shapes]
    parts = (p.split(sizes) for p in (pages.keys.flatten(0, 1), pages.values.flatten(0, 1), mask))
    return [
        Run(keys.view(n, 1, slots, -1), values.view(n, 1, slots, -1), own.view(n, 1, 1, slots))
        for (n, slots), keys, values, own in zip(shapes, *parts, strict=True)
    ]


def _across_pages(
    queries: Tensor, now: Tensor, pages: Pages, table: PageTable, rule: AttentionParams, heads: int
) -> Tensor:
    """Attend within each page, then weigh a lane's pages by their share of its softmax."""
    logits = _logits(queries[table.owners], now[table.owners], pages, rule)
    within = _mix(logits.softmax(dim=-1), pages.values)  # [pages, group, dim]
    masses = logits.logsumexp(dim=-1)[table.pages].masked_fill(table.padding[..., None], _HIDDEN)
    shares = _softmax(masses.mT, rule, heads)  # [lanes, group, most pages]
    return (shares.mT[..., None] * within[table.pages]).sum(dim=1).to(queries.dtype)
