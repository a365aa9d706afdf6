"""Prefill attention in torch, fused where it can be and otherwise in blocks of queries.

Queries are [heads, group, new, dim], and belong to the last `new` columns of the keys.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import PAD, DenseKV

# How many attention weights are held at once: enough to fill a CPU's cache, or keep a GPU busy.
_WEIGHTS_PER_BLOCK = {"cpu": 2**21}
_WEIGHTS_PER_GPU_BLOCK = 2**27
_CAUSAL_ROWS, _MAX_ROWS_TO_SPLIT = 192, 1200
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# On Hopper, cuDNN is reported to be about twice as fast as flash, but spends 0.4 s planning each
# new shape. Over 32 layers, that pays off once tokens² * query heads * dim reaches this.
_WORK_WORTH_CUDNN = 32768**2 * 32 * 128

cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
"""torch's fused CPU kernel. Unlike the public function, it returns each query's log-sum-exp too."""


def attend(
    queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None
) -> Tensor:
    heads, group, new, _ = queries.shape
    fused = params.fusable and received is None
    if fused and is_plain_causal(queries, kv, params):
        return _causal(queries, kv, params.scale).permute(2, 0, 1, 3)
    if fused and params.window is None and _fuses_on_cpu(queries, kv):
        return _with_cached_tokens(queries, kv, params).permute(2, 0, 1, 3)
    output = queries.new_empty(new, heads, group, kv.values.shape[-1])
    for head, rows, columns, block, block_kv, head_params in _in_blocks(queries, kv, params):
        if fused:
            output[rows, head] = _masked(block, block_kv, params).transpose(0, 1)
            continue
        weights = attention_weights(block, block_kv, head_params)[0].flatten(0, 1)
        attended = weights.to(queries.dtype) @ block_kv.values[0]  # [group * rows, dim]
        output[rows, head] = attended.unflatten(0, (group, -1)).transpose(0, 1)
        if received is not None:
            received[head, columns].add_(weights.sum(dim=0), alpha=1 / group)
    return output


def is_plain_causal(queries: Tensor, kv: DenseKV, params: AttentionParams) -> bool:
    """Returns whether one unmasked call of a fused kernel can do this prefill on this device."""
    group, new = queries.shape[1:3]
    if not (params.fusable and new == kv.tokens <= (params.window or new)):
        return False
    if not queries.is_cuda:
        return _fuses_on_cpu(queries, kv)
    call = cuda.SDPAParams(queries, *_expanded(kv, group), None, 0.0, True, False)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def strongest_attention(
    queries: Tensor, kv: DenseKV, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    largest, squares = kv.keys.new_zeros(2, *kv.positions.shape, dtype=torch.float32)
    for head, _, columns, block, block_kv, head_params in _in_blocks(queries, kv, params):
        weights = attention_weights(block, block_kv, head_params)[0]  # [group, rows, columns]
        group_max = reduce(lambda first, other: first.clamp_(min=other), weights)
        largest[head, columns].clamp_(min=group_max.amax(dim=0))
        squares[head, columns].add_(group_max.square_().sum(dim=0))
        del weights, group_max  # Otherwise two blocks would be held at once.
    return largest, squares


def attention_weights(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Returns the float32 attention probabilities, [heads, group, new, tokens]."""
    group, new = queries.shape[1:3]
    with torch.autocast(queries.device.type, enabled=False):  # In 16 bits q·k can overflow.
        logits = (queries.float() * params.scale).flatten(1, 2) @ kv.keys.float().mT
    logits = params.capped(logits).unflatten(1, (group, new))
    if params.padding:  # Adding one row of biases is faster than applying a mask.
        logits += torch.where(kv.positions == PAD, -torch.inf, 0.0)[:, None, None]
    # Without a sliding window, the causal mask covers only the new tokens.
    masked = slice(-new if params.window is None else 0, None)
    logits[..., masked].masked_fill_(~_visible(new, kv.positions[:, masked], params), -torch.inf)
    return params.softmax(logits, in_place=True)


def weights_per_block(device: torch.device) -> int:
    return _WEIGHTS_PER_BLOCK.get(device.type, _WEIGHTS_PER_GPU_BLOCK)


def _fuses_on_cpu(queries: Tensor, kv: DenseKV) -> bool:
    return queries.is_cpu and kv.values.shape[-1] == queries.shape[-1]


def _sdpa(backends: list[SDPBackend], *tensors: Tensor, **options: Any) -> Tensor:
    with sdpa_kernel(backends):
        return F.scaled_dot_product_attention(*tensors, **options)  # type: ignore[arg-type]


def _causal(queries: Tensor, kv: DenseKV, scale: float) -> Tensor:
    """Attends within a whole prompt, in one fused call. Returns [heads, group, new, dim]."""
    heads, group, new, _ = queries.shape
    if queries.numel() * new >= _WORK_WORTH_CUDNN and cuda.cudnn_sdp_enabled():
        tensors = queries.flatten(0, 1)[None], kv.keys[None], kv.values[None]
        if cuda.can_use_flash_attention(cuda.SDPAParams(*tensors, None, 0.0, True, True)):
            # torch prefers cuDNN only on the GPUs, and with the versions, where it is the faster.
            backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
            output = _sdpa(backends, *tensors, is_causal=True, scale=scale, enable_gqa=True)
            return output[0].unflatten(0, (heads, group))
    return _sdpa(_NOT_CUDNN, queries, *_expanded(kv, group), is_causal=True, scale=scale)


def _masked(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Attends from a block of one head's queries, under a mask. Returns [group, rows, dim]."""
    group, rows = queries.shape[1:3]
    mask = _visible(rows, kv.positions, params)
    if _fuses_on_cpu(queries, kv):
        return _sdpa(_NOT_CUDNN, queries, *_expanded(kv, group), mask, scale=params.scale)[0]
    # On CUDA only the memory-efficient kernel takes a mask. It refuses `enable_gqa` and misreads
    # expanded keys (pytorch issue 191937), so the group is stacked along the rows instead.
    tensors = (part[None] for part in (queries.flatten(1, 2), kv.keys, kv.values))
    output = _sdpa(_NOT_CUDNN, *tensors, mask.repeat(1, 1, group, 1), scale=params.scale)
    return output[0, 0].unflatten(0, (group, rows))


def _visible(new: int, positions: Tensor, params: AttentionParams) -> Tensor:
    """Returns the [heads, 1, new, tokens] mask for [heads, tokens] positions."""
    return params.visible(positions[:, None, -new:, None], positions[:, None, None, :])


def _expanded(kv: DenseKV, group: int) -> tuple[Tensor, Tensor]:
    # A stride of 0 shares the keys within a group. `enable_gqa` would too, but where CUDA has no
    # flash kernel it falls back to the math kernel, which holds the whole matrix.
    keys, values = (part[:, None].expand(-1, group, -1, -1) for part in kv[:2])
    return keys, values


def _with_cached_tokens(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """Attends to cached and to new tokens separately, which needs no mask, and merges the two."""
    group, new = queries.shape[1:3]
    past, past_lse = _to_cached_tokens(queries.flatten(1, 2), kv.span(0, -new), params)
    output, new_lse = _to_new_tokens(queries, *_expanded(kv.span(-new), group), params.scale)
    share = torch.sigmoid(past_lse.reshape(-1, group, new) - new_lse)[..., None]
    return output.float().lerp_(past.reshape(output.shape).float(), share).to(queries.dtype)


def _to_new_tokens(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Attends causally among the new tokens. Returns the output and its log-sum-exp."""
    new = queries.shape[2]
    if not _CAUSAL_ROWS < new <= _MAX_ROWS_TO_SPLIT:
        return cpu_flash(queries, keys, values, is_causal=True, scale=scale)

    def up_to(stop: int, block: Tensor) -> tuple[Tensor, Tensor]:
        rows = block.shape[2]
        mask = block.new_full((rows, stop), -torch.inf).triu_(stop - rows + 1)
        return cpu_flash(block, keys[:, :, :stop], values[:, :, :stop], attn_mask=mask, scale=scale)

    # The kernel skips masked keys only 512 at a time, so several shorter calls do less work.
    blocks = queries.split(_CAUSAL_ROWS, dim=2)
    stops = accumulate(block.shape[2] for block in blocks)
    outputs, lses = zip(*map(up_to, stops, blocks), strict=True)
    return torch.cat(outputs, dim=2), torch.cat(lses, dim=2)


def _to_cached_tokens(
    queries: Tensor, past: DenseKV, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Attends from [heads, rows, dim] queries to cached tokens, skipping each head's padding."""
    parts = [part[:, None] for part in (queries, past.keys, past.values)]
    if not params.padding:
        return cpu_flash(*parts, scale=params.scale)
    results = [
        cpu_flash(rows[None], keys[None, :, skip:], values[None, :, skip:], scale=params.scale)
        for rows, keys, values, skip in zip(*parts, params.padding, strict=True)
    ]
    outputs, lses = zip(*results, strict=True)
    return torch.cat(outputs), torch.cat(lses)


def _in_blocks(
    queries: Tensor, kv: DenseKV, params: AttentionParams
) -> Iterator[tuple[int, slice, slice, Tensor, DenseKV, AttentionParams]]:
    """Yields (head, rows, columns, queries, kv, params) for each block of each head's queries.

    Taking one head at a time makes a block tall, so that its matrix products run at full speed.
    """
    heads = len(queries)
    sinks = [None] * heads if params.sinks is None else params.sinks.chunk(heads)
    for head in range(heads):
        head_kv = DenseKV(*(part[head : head + 1].contiguous() for part in kv))
        head_params = params._replace(sinks=sinks[head])
        for rows, columns in _blocks(queries, kv.tokens, params.window):
            block_kv = head_kv.span(columns.start, columns.stop)
            yield head, rows, columns, queries[head : head + 1, :, rows], block_kv, head_params


def _blocks(queries: Tensor, tokens: int, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yields the rows of each block of queries, and the columns that those rows might see."""
    group, new = queries.shape[1:3]
    reach = min(tokens, window or tokens)
    max_weights = weights_per_block(queries.device)
    # A multiple of 8 divides evenly among threads and vector lanes.
    height = max(8, min(max_weights // (group * reach), max(reach, 64)) // 8 * 8)
    past = tokens - new
    for start in range(0, new, height):
        stop = min(new, start + height)
        # Positions rise by at least 1 a column, so a window spans at most that many columns.
        yield slice(start, stop), slice(max(0, past + start - reach + 1), past + stop)
