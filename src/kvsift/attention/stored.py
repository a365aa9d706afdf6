"""Attends to a layer's stored segments where they are mapped, with a C++ kernel for a CPU."""

import warnings
from functools import cache

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.errors import first_line
from kvsift.native.build import Kernel, library
from kvsift.native.layers import layers
from kvsift.store.segments import SEGMENT_TOKENS, LayerShape, SegmentLayout

_DIM_MULTIPLE = 8


class MappedSegments:
    def __init__(self, layout: SegmentLayout, segments: list[Tensor]) -> None:
        self._layout, self._segments = layout, segments
        addresses = [segment.data_ptr() for segment in segments]
        self._addresses = torch.tensor(addresses, dtype=torch.int64, device="cpu")

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor | None:
        """Attends causally to the segments and then `keys`, as `AttentionBackend.prefill` would.

        It returns None if the kernel does not support the layer.
        """
        _, key_dim, value_dim, dtype = self._layout.layers[layer]
        is_float32 = dtype == queries.dtype == keys.dtype == values.dtype == torch.float32
        if not (queries.is_cpu and is_float32 and params.fusable and params.window is None):
            return None
        if not value_dim or key_dim % _DIM_MULTIPLE or value_dim % _DIM_MULTIPLE:
            return None
        kernel = _checked_kernel(key_dim, value_dim) if layers() else None
        if kernel is None:
            return None
        return self.run(kernel, layer, queries, keys, values, params.scale)

    def run(
        self,
        kernel: Kernel,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
    ) -> Tensor:
        heads, group, new, _ = queries.shape
        output = queries.new_empty(new, heads, group, values.shape[-1])
        inputs = queries.contiguous(), self._addresses, keys.contiguous(), values.contiguous()
        offsets = self._layout.offsets[2 * layer : 2 * layer + 2]
        sizes = heads, group, new, keys.shape[1], torch.get_num_threads()
        kernel((*inputs, output), len(self._segments), *offsets, *sizes, scale)
        return output


@cache
def _checked_kernel(key_dim: int, value_dim: int) -> Kernel | None:
    constants = {"KEY_DIM": key_dim, "VALUE_DIM": value_dim, "SEGMENT_TOKENS": SEGMENT_TOKENS}
    try:
        kernel = Kernel(library("stored_attention.cpp", constants).attend, 5, 8, 1)
    except (OSError, RuntimeError) as error:
        cause = first_line(error)
    else:
        if _agrees_with_torch(kernel, LayerShape(2, key_dim, value_dim, torch.float32)):
            return kernel
        cause = "its results differ from torch's"
    warnings.warn(f"Checking without the C++ kernel, which is slower: {cause}", stacklevel=2)
    return None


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
    result = segments.run(kernel, 0, queries, *kv.span(stored)[:2], scale)
    return torch.allclose(result, expected, atol=1e-4)
