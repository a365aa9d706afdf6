"""Attention for a run of one sequence's prompt tokens. No tokens x tokens matrix is ever held.

Queries are [heads, group, new, dim], and belong to the last `new` of the entries.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import HOLE, DenseKV

# Attention weights held at once: sized for a CPU's last cache, and to keep a GPU busy.
_WEIGHTS_PER_BLOCK = {"cpu": 2**21}
_WEIGHTS_PER_GPU_BLOCK = 2**27
_CAUSAL_ROWS, _MOST_ROWS_DIVIDED = 192, 1200

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def attend(
    queries: Tensor, entries: DenseKV, rule: AttentionParams, received: Tensor | None
) -> Tensor:
    """Returns [new, heads, group, dim], and adds each key's attention to `received`, if given."""
    heads, group, new, _ = queries.shape
    fused = rule.fusable and received is None
    if fused and new == entries.tokens <= (rule.window or new):
        return _fused(queries, entries, rule, None).permute(2, 0, 1, 3)
    same_dim = entries.values.shape[-1] == queries.shape[-1]
    if fused and rule.window is None and queries.is_cpu and same_dim:
        return _after_a_past(queries, entries, rule).permute(2, 0, 1, 3)
    output = queries.new_empty(new, heads, group, entries.values.shape[-1])
    for head, rows, columns, block, seen, own_rule in _in_blocks(queries, entries, rule):
        if fused:
            visible = _visible(block.shape[2], seen.positions, rule)
            output[rows, head] = _fused(block, seen, rule, visible)[0].transpose(0, 1)
            continue
        weights = attention_weights(block, seen, own_rule)[0].flatten(0, 1)
        mixed = weights.to(queries.dtype) @ seen.values[0]  # [group * rows, dim]
        output[rows, head] = mixed.unflatten(0, (group, -1)).transpose(0, 1)
        if received is not None:
            received[head, columns].add_(weights.sum(dim=0), alpha=1 / group)
    return output


def strongest_attention(
    queries: Tensor, entries: DenseKV, rule: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Of the most that each key gets from a token's group: the largest, and the sum of squares.

    Both are [heads, tokens], float32.
    """
    largest, squares = entries.keys.new_zeros(2, *entries.positions.shape, dtype=torch.float32)
    for head, _, columns, block, seen, own_rule in _in_blocks(queries, entries, rule):
        group = attention_weights(block, seen, own_rule)[0]
        most = reduce(lambda first, other: first.clamp_(min=other), group)  # [rows, columns]
        largest[head, columns].clamp_(min=most.amax(dim=0))
        squares[head, columns].add_(most.square_().sum(dim=0))
        del group, most  # Or two blocks are held at once.
    return largest, squares


def attention_weights(queries: Tensor, entries: DenseKV, rule: AttentionParams) -> Tensor:
    """Returns [heads, group, new, tokens], float32."""
    group, new = queries.shape[1:3]
    logits = (queries * rule.scale).flatten(1, 2) @ entries.keys.to(queries.dtype).mT
    logits = rule.capped(logits).unflatten(1, (group, new))
    if rule.holes:  # A row of numbers is added faster than a mask is applied.
        logits += torch.where(entries.positions == HOLE, -torch.inf, 0.0)[:, None, None]
    # Without a sliding window, nothing else can be hidden but the queries' own tokens.
    masked = slice(-new if rule.window is None else 0, None)
    logits[..., masked].masked_fill_(~_visible(new, entries.positions[:, masked], rule), -torch.inf)
    return rule.softmax(logits, in_place=True)


def _visible(new: int, positions: Tensor, rule: AttentionParams) -> Tensor:
    """[heads, tokens] -> [heads, 1, new, tokens]"""
    return rule.visible(positions[:, None, -new:, None], positions[:, None, None, :])


def _fused(
    queries: Tensor, entries: DenseKV, rule: AttentionParams, visible: Tensor | None
) -> Tensor:
    return F.scaled_dot_product_attention(
        queries, *_shared(entries, queries), visible, is_causal=visible is None, scale=rule.scale
    )


def _shared(entries: DenseKV, queries: Tensor) -> tuple[Tensor, Tensor]:
    # A stride of 0 shares the keys within a group. `enable_gqa` would too, but on CUDA it can
    # fall back to the kernel that holds the whole matrix.
    keys, values = (part[:, None].expand(-1, queries.shape[1], -1, -1) for part in entries[:2])
    return keys, values


def _after_a_past(queries: Tensor, entries: DenseKV, rule: AttentionParams) -> Tensor:
    """Attend to the past and to the new tokens apart, which needs no mask, and merge the two."""
    group, new = queries.shape[1:3]
    behind, behind_mass = _to_the_past(queries.flatten(1, 2), entries.span(0, -new), rule)
    among, among_mass = _among_themselves(queries, *_shared(entries.span(-new), queries), rule)
    share = torch.sigmoid(behind_mass.reshape(-1, group, new) - among_mass)[..., None]
    return among.float().lerp_(behind.reshape(among.shape).float(), share).to(queries.dtype)


def _among_themselves(
    queries: Tensor, keys: Tensor, values: Tensor, rule: AttentionParams
) -> tuple[Tensor, Tensor]:
    """The kernel skips hidden keys only 512 at a time, which saves a chunk next to nothing."""
    new = queries.shape[2]
    if not _CAUSAL_ROWS < new <= _MOST_ROWS_DIVIDED:
        return _flash(queries, keys, values, is_causal=True, scale=rule.scale)

    def up_to(stop: int, own: Tensor) -> tuple[Tensor, Tensor]:
        rows = own.shape[2]
        mask = own.new_full((rows, stop), -torch.inf).triu_(stop - rows + 1)
        return _flash(own, keys[:, :, :stop], values[:, :, :stop], attn_mask=mask, scale=rule.scale)

    blocks = queries.split(_CAUSAL_ROWS, dim=2)
    stops = accumulate(block.shape[2] for block in blocks)
    outputs, masses = zip(*map(up_to, stops, blocks), strict=True)
    return torch.cat(outputs, dim=2), torch.cat(masses, dim=2)


def _to_the_past(queries: Tensor, past: DenseKV, rule: AttentionParams) -> tuple[Tensor, Tensor]:
    """[heads, rows, dim] -> the output and the log of its mass. No work is spent on holes."""
    parts = [part[:, None] for part in (queries, past.keys, past.values)]
    if not rule.holes:
        return _flash(*parts, scale=rule.scale)
    heads = zip(*parts, (past.positions == HOLE).sum(dim=1).tolist(), strict=True)
    outputs, masses = zip(
        *(
            _flash(own[None], keys[None, :, holes:], values[None, :, holes:], scale=rule.scale)
            for own, keys, values, holes in heads
        ),
        strict=True,
    )
    return torch.cat(outputs), torch.cat(masses)


def weights_per_block(device: torch.device) -> int:
    return _WEIGHTS_PER_BLOCK.get(device.type, _WEIGHTS_PER_GPU_BLOCK)


def _in_blocks(
    queries: Tensor, entries: DenseKV, rule: AttentionParams
) -> Iterator[tuple[int, slice, slice, Tensor, DenseKV, AttentionParams]]:
    """Head by head, so that a block is many queries tall and its products run at full speed."""
    heads = len(queries)
    for head in range(heads):
        own = slice(head, head + 1)
        lane = DenseKV(*(part[own].contiguous() for part in entries))
        own_rule = (
            rule if rule.sinks is None else rule._replace(sinks=rule.sinks.chunk(heads)[head])
        )
        for rows, columns in _blocks(queries, entries.tokens, rule):
            seen = lane.span(columns.start, columns.stop)
            yield head, rows, columns, queries[own, :, rows], seen, own_rule


def _blocks(queries: Tensor, tokens: int, rule: AttentionParams) -> Iterator[tuple[slice, slice]]:
    """Yield blocks of queries, each with the slots that it might see."""
    group, new = queries.shape[1:3]
    reach = min(tokens, rule.window or tokens)
    room = weights_per_block(queries.device)
    # A multiple of 8 divides evenly among threads and vector lanes.
    height = max(8, min(room // (group * reach), max(reach, 64)) // 8 * 8)
    past = tokens - new
    for start in range(0, new, height):
        stop = min(new, start + height)
        # Positions rise by at least 1 a slot, so a window spans at most that many slots.
        yield slice(start, stop), slice(max(0, past + start - reach + 1), past + stop)
