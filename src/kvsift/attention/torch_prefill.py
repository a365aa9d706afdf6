"""Prefill attention in torch, fused where it can be and otherwise in blocks of queries.

Queries are [heads, group, new, dim], and belong to the last `new` columns of the keys.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import PAD, DenseKV

# Attention weights held at once: sized for a CPU's last cache, and to keep a GPU busy.
_WEIGHTS_PER_BLOCK = {"cpu": 2**21}
_WEIGHTS_PER_GPU_BLOCK = 2**27
_CAUSAL_ROWS, _MOST_ROWS_DIVIDED = 192, 1200
# cuDNN's attention makes a new plan for each shape, which takes far longer than the call.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
"""Unlike the public function, it also returns the log-sum-exp of each query's logits."""


def attend(
    queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None
) -> Tensor:
    heads, group, new, _ = queries.shape
    fused = params.fusable and received is None
    if fused and is_plain_causal(queries, kv, params):
        output = _sdpa(queries, *_for_each_member(kv, group), is_causal=True, scale=params.scale)
        return output.permute(2, 0, 1, 3)
    if fused and params.window is None and _fuses_on_cpu(queries, kv):
        return _after_a_past(queries, kv, params).permute(2, 0, 1, 3)
    output = queries.new_empty(new, heads, group, kv.values.shape[-1])
    for head, rows, columns, block, seen, own_params in _in_blocks(queries, kv, params):
        if fused:
            # Not `_for_each_member`: with a mask, CUDA's memory-efficient kernel misreads keys
            # that have a stride of 0 (pytorch issue 191937).
            keys, values = seen.keys[:, None], seen.values[:, None]
            mask = _visible(block.shape[2], seen.positions, params)
            mixed = _sdpa(block, keys, values, mask, scale=params.scale, enable_gqa=True)
            output[rows, head] = mixed[0].transpose(0, 1)
            continue
        weights = attention_weights(block, seen, own_params)[0].flatten(0, 1)
        mixed = weights.to(queries.dtype) @ seen.values[0]  # [group * rows, dim]
        output[rows, head] = mixed.unflatten(0, (group, -1)).transpose(0, 1)
        if received is not None:
            received[head, columns].add_(weights.sum(dim=0), alpha=1 / group)
    return output


def is_plain_causal(queries: Tensor, kv: DenseKV, params: AttentionParams) -> bool:
    """Whether one call of a fused kernel covers it. Some GPUs have none for some dtypes."""
    group, new = queries.shape[1:3]
    if not (params.fusable and new == kv.tokens <= (params.window or new)):
        return False
    if not queries.is_cuda:
        return _fuses_on_cpu(queries, kv)
    call = cuda.SDPAParams(queries, *_for_each_member(kv, group), None, 0.0, True, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def strongest_attention(
    queries: Tensor, kv: DenseKV, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    largest, squares = kv.keys.new_zeros(2, *kv.positions.shape, dtype=torch.float32)
    for head, _, columns, block, seen, own_params in _in_blocks(queries, kv, params):
        group = attention_weights(block, seen, own_params)[0]
        most = reduce(lambda first, other: first.clamp_(min=other), group)  # [rows, columns]
        largest[head, columns].clamp_(min=most.amax(dim=0))
        squares[head, columns].add_(most.square_().sum(dim=0))
        del group, most  # Or two blocks are held at once.
    return largest, squares


def attention_weights(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Returns [heads, group, new, tokens], float32."""
    group, new = queries.shape[1:3]
    with torch.autocast(queries.device.type, enabled=False):  # In 16 bits q·k can overflow.
        logits = (queries.float() * params.scale).flatten(1, 2) @ kv.keys.float().mT
    logits = params.capped(logits).unflatten(1, (group, new))
    if params.padding:  # A row of numbers is added faster than a mask is applied.
        logits += torch.where(kv.positions == PAD, -torch.inf, 0.0)[:, None, None]
    # Without a sliding window, nothing else can be hidden but the queries' own tokens.
    masked = slice(-new if params.window is None else 0, None)
    logits[..., masked].masked_fill_(~_visible(new, kv.positions[:, masked], params), -torch.inf)
    return params.softmax(logits, in_place=True)


def weights_per_block(device: torch.device) -> int:
    return _WEIGHTS_PER_BLOCK.get(device.type, _WEIGHTS_PER_GPU_BLOCK)


def _fuses_on_cpu(queries: Tensor, kv: DenseKV) -> bool:
    return queries.is_cpu and kv.values.shape[-1] == queries.shape[-1]


def _sdpa(queries: Tensor, *arguments: Tensor, **options: float) -> Tensor:
    with sdpa_kernel(_NOT_CUDNN):
        return F.scaled_dot_product_attention(queries, *arguments, **options)  # type: ignore[arg-type]


def _visible(new: int, positions: Tensor, params: AttentionParams) -> Tensor:
    """[heads, tokens] -> [heads, 1, new, tokens]"""
    return params.visible(positions[:, None, -new:, None], positions[:, None, None, :])


def _for_each_member(kv: DenseKV, group: int) -> tuple[Tensor, Tensor]:
    # A stride of 0 shares the keys within a group. `enable_gqa` would too, but on CUDA it can
    # fall back to the kernel that holds the whole matrix.
    keys, values = (part[:, None].expand(-1, group, -1, -1) for part in kv[:2])
    return keys, values


def _after_a_past(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Attend to the past and to the new tokens apart, which needs no mask, and merge the two."""
    group, new = queries.shape[1:3]
    past, past_lse = _to_the_past(queries.flatten(1, 2), kv.span(0, -new), params)
    own, own_lse = _to_new_tokens(queries, *_for_each_member(kv.span(-new), group), params.scale)
    share = torch.sigmoid(past_lse.reshape(-1, group, new) - own_lse)[..., None]
    return own.float().lerp_(past.reshape(own.shape).float(), share).to(queries.dtype)


def _to_new_tokens(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The kernel skips masked keys only 512 at a time, so a chunk is divided into shorter calls."""
    new = queries.shape[2]
    if not _CAUSAL_ROWS < new <= _MOST_ROWS_DIVIDED:
        return cpu_flash(queries, keys, values, is_causal=True, scale=scale)

    def up_to(stop: int, own: Tensor) -> tuple[Tensor, Tensor]:
        rows = own.shape[2]
        mask = own.new_full((rows, stop), -torch.inf).triu_(stop - rows + 1)
        return cpu_flash(own, keys[:, :, :stop], values[:, :, :stop], attn_mask=mask, scale=scale)

    blocks = queries.split(_CAUSAL_ROWS, dim=2)
    stops = accumulate(block.shape[2] for block in blocks)
    outputs, lses = zip(*map(up_to, stops, blocks), strict=True)
    return torch.cat(outputs, dim=2), torch.cat(lses, dim=2)


def _to_the_past(queries: Tensor, past: DenseKV, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """[heads, rows, dim] -> the output and its log-sum-exp. No work is spent on padding."""
    parts = [part[:, None] for part in (queries, past.keys, past.values)]
    if not params.padding:
        return cpu_flash(*parts, scale=params.scale)
    outputs, lses = zip(
        *(
            cpu_flash(own[None], keys[None, :, skip:], values[None, :, skip:], scale=params.scale)
            for own, keys, values, skip in zip(*parts, params.padding, strict=True)
        ),
        strict=True,
    )
    return torch.cat(outputs), torch.cat(lses)


def _in_blocks(
    queries: Tensor, kv: DenseKV, params: AttentionParams
) -> Iterator[tuple[int, slice, slice, Tensor, DenseKV, AttentionParams]]:
    """Head by head, so that a block is many queries tall and its products run at full speed."""
    heads, sinks = len(queries), params.sinks
    for head in range(heads):
        own = slice(head, head + 1)
        own_kv = DenseKV(*(part[own].contiguous() for part in kv))
        own_params = params if sinks is None else params._replace(sinks=sinks.chunk(heads)[head])
        for rows, columns in _blocks(queries, kv.tokens, params.window):
            seen = own_kv.span(columns.start, columns.stop)
            yield head, rows, columns, queries[own, :, rows], seen, own_params


def _blocks(queries: Tensor, tokens: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yield blocks of queries, each with the columns that it might see."""
    group, new = queries.shape[1:3]
    reach = min(tokens, window or tokens)
    room = weights_per_block(queries.device)
    # A multiple of 8 divides evenly among threads and vector lanes.
    height = max(8, min(room // (group * reach), max(reach, 64)) // 8 * 8)
    past = tokens - new
    for start in range(0, new, height):
        stop = min(new, start + height)
        # Positions rise by at least 1 a column, so a window spans at most that many columns.
        yield slice(start, stop), slice(max(0, past + start - reach + 1), past + stop)
