"""The backend that decodes with C++ kernels, for float32 on a CPU."""

from functools import cache

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend
from kvsift.attention.params import DecodeCall
from kvsift.cache import block_pool, block_table, codec
from kvsift.cache.slots import SlotFormat
from kvsift.native.build import Kernel, library
from kvsift.native.layers import layers

_C_TYPES = {torch.float32: "float", torch.int8: "int8_t", torch.uint8: "uint8_t"}
_SIMD_WIDTH = 8


class CppBackend(AttentionBackend):
    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        width = _SIMD_WIDTH * format.packing
        fills_vectors = format.key_dim % width == format.value_dim % width == 0
        return dtype == torch.float32 and format.dtype in _C_TYPES and fills_vectors

    def decode(self, call: DecodeCall) -> Tensor:
        query, key, value, params, metadata, layer = call
        format = metadata.format(layer)
        if not self.can_capture(format, query.dtype):
            return super().decode(call)
        (rows, heads, _, _), query_heads = key.shape, query.shape[1]
        if format.bits == 4:  # A 4-bit cache is stored after a Hadamard transform.
            query, key, value = map(codec.hadamard, (query, key, value))
        query, key, value = query.contiguous(), key.float().contiguous(), value.float().contiguous()
        sinks = None if params.sinks is None else params.sinks.float().contiguous()
        output = query.new_empty(rows, 1, query_heads, format.value_dim)
        tensors = query, key, value, sinks, metadata.inputs_on(query.device), output
        integers = layer, rows, heads, params.window or 0, torch.get_num_threads()
        _kernel(format, query_heads // heads)(tensors, *integers, params.scale, params.softcap or 0)
        return codec.hadamard(output) if format.bits == 4 else output

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        rows, _, new, _ = query.shape
        if new > 1 or query.dtype != torch.float32 or len(cos) != rows or not (cpp := layers()):
            return super().rotate(query, key, cos, sin)
        cos, sin = cos.contiguous(), sin.contiguous()
        return cpp.rotate(query.contiguous(), cos, sin), cpp.rotate(key.contiguous(), cos, sin)


@cache
def _kernel(format: SlotFormat, group: int) -> Kernel:
    constants = {
        "Stored": _C_TYPES[format.dtype],
        "KEY_DIM": format.key_dim,
        "VALUE_DIM": format.value_dim,
        "GROUP": group,
        "BLOCK_SIZE": block_pool.BLOCK_SIZE,
        "ADDRESSES_PER_BLOCK": block_pool.ADDRESSES_PER_BLOCK,
        "HEADER_SIZE": block_table.HEADER_SIZE,
        "STEPS_PER_OCTAVE": codec.STEPS_PER_OCTAVE,
        "OCTAVE_OFFSET": codec.OCTAVE_OFFSET,
        "LARGEST_CODE": codec.LARGEST_CODE[format.bits or 8],
    }
    return Kernel(library("attention.cpp", constants).decode, 6, 5, 2)
