"""Attends to a layer's stored segments where they are mapped, with a C++ kernel for a CPU."""

from functools import cache, partial

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.native.build import Kernel, checked, library
from kvsift.native.layers import layers
from kvsift.store.segments import SEGMENT_TOKENS, LayerShape, SegmentLayout

_DIM_MULTIPLE = 8


class MappedSegments:
    """The addresses of some segments, which this object keeps mapped."""

    def __init__(self, layout: SegmentLayout, segments: list[Tensor]) -> None:
        self.layout, self._segments = layout, segments
        addresses = [segment.data_ptr() for segment in segments]
        self.addresses = torch.tensor(addresses, dtype=torch.int64, device="cpu")


_NO_SEGMENTS = MappedSegments(SegmentLayout([LayerShape(0, 0, 0, torch.float32)]), [])


def attend_to_segments(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    params: AttentionParams,
    segments: MappedSegments = _NO_SEGMENTS,
    layer: int = 0,
) -> Tensor | None:
    """Attends causally to a layer's segments and then `keys`, as `AttentionBackend.prefill` would.

    It returns None if the kernel does not support the layer.
    """
    dtypes = {segments.layout.layers[layer].dtype, queries.dtype, keys.dtype, values.dtype}
    is_plain = params.fusable and params.window is None and not params.padding
    key_dim, value_dim = keys.shape[-1], values.shape[-1]
    fills_vectors = value_dim and key_dim % _DIM_MULTIPLE == value_dim % _DIM_MULTIPLE == 0
    if not (
        queries.is_cpu and dtypes == {torch.float32} and is_plain and fills_vectors and layers()
    ):
        return None
    kernel = _checked_kernel(key_dim, value_dim)
    return (
        None
        if kernel is None
        else _run(kernel, queries, keys, values, params.scale, segments, layer)
    )


def _run(
    kernel: Kernel,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    segments: MappedSegments,
    layer: int,
) -> Tensor:
    heads, group, new, _ = queries.shape
    output = queries.new_empty(new, heads, group, values.shape[-1])
    inputs = queries.contiguous(), segments.addresses, keys.contiguous(), values.contiguous()
    offsets = segments.layout.offsets[2 * layer : 2 * layer + 2]
    sizes = heads, group, new, keys.shape[1], torch.get_num_threads()
    kernel((*inputs, output), len(segments.addresses), *offsets, *sizes, scale)
    return output


@cache
def _checked_kernel(key_dim: int, value_dim: int) -> Kernel | None:
    constants = {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "SEGMENT_TOKENS": SEGMENT_TOKENS}
    return checked(
        lambda: Kernel(library("stored_attention.cpp", constants).attend, 5, 8, 1),
        partial(_agrees_with_torch, shape=LayerShape(2, key_dim, value_dim, torch.float32)),
        "Attending to the store",
    )


def _agrees_with_torch(kernel: Kernel, shape: LayerShape) -> bool:
    generator, stored, tokens = (
        torch.Generator().manual_seed(0),
        SEGMENT_TOKENS,
        SEGMENT_TOKENS + 43,
    )

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")

    keys, values = normal(1, 2, tokens, shape.key_dim), normal(1, 2, tokens, shape.value_dim)
    kv, queries = (
        DenseKV.of_new_tokens(keys, values, 0, shape.dtype),
        normal(2, 3, 19, shape.key_dim),
    )
    layout, scale = SegmentLayout([shape]), shape.key_dim**-0.5
    segments = MappedSegments(layout, [*layout.packed(0, *kv.span(0, stored)[:2])])
    with torch.autocast("cpu", enabled=False):
        expected = TORCH.prefill(queries, kv, AttentionParams(scale))
    result = _run(kernel, queries, *kv.span(stored)[:2], scale, segments, 0)
    return torch.allclose(result, expected, atol=1e-4)
