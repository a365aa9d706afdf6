"""Applies the rotary embedding to queries and keys in one kernel, where torch launches ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvsift.attention.kernels.common import launch, padded

HEADS_PER_PROGRAM = tl.constexpr(8)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Implements `AttentionBackend.rotate`."""
    rows, query_heads, new, dim = query.shape
    query, key = (part.transpose(1, 2).contiguous() for part in (query, key))
    cos, sin = (part.expand(rows, new, dim).contiguous() for part in (cos, sin))
    results = torch.empty_like(query), torch.empty_like(key)
    sizes = query_heads, key.shape[2], dim
    grid = rows * new, triton.cdiv(query_heads, HEADS_PER_PROGRAM.value)
    launch(_rotate, grid, query, key, cos, sin, *results, *sizes, enable_fp_fusion=False)
    return results[0].transpose(1, 2), results[1].transpose(1, 2)


@triton.jit
def _rotate_heads(source, target, cos, sin, heads, COUNT: tl.constexpr, DIM: tl.constexpr):
    dims = tl.arange(0, cos.shape[1])[None, :]
    starts = (tl.program_id(0).to(tl.int64) * COUNT + heads) * DIM
    present = (heads < COUNT) & (dims < DIM)
    vectors = tl.load(source + starts + dims, mask=present)
    partner = tl.load(source + starts + (dims + DIM // 2) % DIM, mask=present).to(tl.float32)
    # Each product is rounded as torch rounds it, so 16-bit results equal the model's exactly.
    cos_term = (vectors.to(tl.float32) * cos).to(vectors.dtype).to(tl.float32)
    partner = tl.where(dims < DIM // 2, -partner, partner)
    sin_term = (partner * sin).to(vectors.dtype).to(tl.float32)
    tl.store(target + starts + dims, (cos_term + sin_term).to(vectors.dtype), mask=present)


@triton.jit
def _rotate(
    query,  # [tokens, query heads, dim]
    key,  # [tokens, heads, dim]
    cos,  # [tokens, dim]
    sin,
    new_query,
    new_key,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    DIM: tl.constexpr,
):
    dims = tl.arange(0, padded(DIM))[None, :]
    offsets = tl.program_id(0).to(tl.int64) * DIM + dims
    token_cos = tl.load(cos + offsets, mask=dims < DIM).to(tl.float32)
    token_sin = tl.load(sin + offsets, mask=dims < DIM).to(tl.float32)
    heads = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    _rotate_heads(query, new_query, token_cos, token_sin, heads, QUERY_HEADS, DIM)
    _rotate_heads(key, new_key, token_cos, token_sin, heads, KEY_HEADS, DIM)
