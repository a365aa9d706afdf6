"""Decode attention by a C++ kernel, for a CPU under `compile`."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend
from kvsift.attention.metadata import AttentionMetadata
from kvsift.attention.params import AttentionParams
from kvsift.cache import block_pool, block_table, codec
from kvsift.cache.slots import SlotFormat

_STORED = {torch.float32: "float", torch.int8: "int8_t"}
_LANES = 8


class CppBackend(AttentionBackend):
    def decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: AttentionMetadata,
        layer: int,
    ) -> Tensor:
        (rows, heads, _, _), query_heads = key.shape, query.shape[1]
        format = metadata.format(layer)
        kernel = _kernel(format, query_heads // heads) if query.dtype == torch.float32 else None
        if kernel is None:
            return super().decode(query, key, value, params, metadata, layer)
        query, key, value = query.contiguous(), key.float().contiguous(), value.float().contiguous()
        sinks = None if params.sinks is None else params.sinks.float().contiguous()
        inputs = metadata.inputs_on(query.device)
        positions = inputs.data_ptr()
        output = query.new_empty(rows, 1, query_heads, format.value_dim)
        kernel(
            query.data_ptr(),
            key.data_ptr(),
            value.data_ptr(),
            None if sinks is None else sinks.data_ptr(),
            positions,
            positions + (1 + layer) * inputs.stride(0) * inputs.itemsize,
            output.data_ptr(),
            rows,
            heads,
            params.window or 0,
            torch.get_num_threads(),
            params.scale,
            params.softcap or 0,
        )
        return output


@cache
def _kernel(format: SlotFormat, group: int) -> Callable[..., None] | None:
    """None for a format that the kernel does not read."""
    from torch._inductor.codecache import CppCodeCache

    if format.dtype not in _STORED or format.key_dim % _LANES or format.value_dim % _LANES:
        return None
    constants = {
        "Stored": _STORED[format.dtype],
        "KEY_DIM": format.key_dim,
        "VALUE_DIM": format.value_dim,
        "GROUP": group,
        "BLOCK_SIZE": block_pool.BLOCK_SIZE,
        "ADDRESSES_PER_BLOCK": block_pool.ADDRESSES_PER_BLOCK,
        "HEADER_SIZE": block_table.HEADER_SIZE,
        "STEPS_PER_OCTAVE": codec.STEPS_PER_OCTAVE,
        "OCTAVE_OFFSET": codec.OCTAVE_OFFSET,
        "LARGEST_CODE": codec.LARGEST_CODE,
    }
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    source += files("kvsift.attention.kernels").joinpath("decode.cpp").read_text("utf-8")
    kernel = CppCodeCache.load(source).decode
    kernel.argtypes = [ctypes.c_void_p] * 7 + [ctypes.c_int] * 4 + [ctypes.c_float] * 2
    kernel.restype = None
    return kernel
