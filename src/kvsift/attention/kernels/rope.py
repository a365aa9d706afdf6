"""The rotary embedding of queries and keys in one kernel, where torch launches ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvsift.attention.kernels.common import launch

_HEADS = 8


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """As `AttentionBackend.rotate`."""
    rows, query_heads, new, dim = query.shape
    query, key = (part.transpose(1, 2).contiguous() for part in (query, key))
    cos, sin = (part.expand(rows, new, dim).contiguous() for part in (cos, sin))
    results = torch.empty_like(query), torch.empty_like(key)
    sizes = query_heads, key.shape[2], dim, triton.next_power_of_2(dim), _HEADS
    grid = rows * new, triton.cdiv(query_heads, _HEADS)
    launch(_rotate, grid, query, key, cos, sin, *results, *sizes, enable_fp_fusion=False)
    return results[0].transpose(1, 2), results[1].transpose(1, 2)


@triton.jit
def _rotate_heads(source, target, cos, sin, heads, COUNT: tl.constexpr, DIM: tl.constexpr):
    dims = tl.arange(0, cos.shape[1])[None, :]
    starts = (tl.program_id(0).to(tl.int64) * COUNT + heads) * DIM
    present = (heads < COUNT) & (dims < DIM)
    own = tl.load(source + starts + dims, mask=present)
    partner = tl.load(source + starts + (dims + DIM // 2) % DIM, mask=present).to(tl.float32)
    # Each product is rounded as torch rounds it, so 16-bit results are the model's own.
    along = (own.to(tl.float32) * cos).to(own.dtype).to(tl.float32)
    across = (tl.where(dims < DIM // 2, -partner, partner) * sin).to(own.dtype).to(tl.float32)
    tl.store(target + starts + dims, (along + across).to(own.dtype), mask=present)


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
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
):
    dims = tl.arange(0, WIDTH)[None, :]
    at = tl.program_id(0).to(tl.int64) * DIM + dims
    own_cos = tl.load(cos + at, mask=dims < DIM).to(tl.float32)
    own_sin = tl.load(sin + at, mask=dims < DIM).to(tl.float32)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    _rotate_heads(query, new_query, own_cos, own_sin, heads, QUERY_HEADS, DIM)
    _rotate_heads(key, new_key, own_cos, own_sin, heads, KEY_HEADS, DIM)
