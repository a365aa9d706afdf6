"""Chooses each device's attention backend, and checks its kernels against torch on first use."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH, AttentionBackend, AttentionMetadata
from kvsift.attention.cpp_backend import CppBackend
from kvsift.attention.kernel_check import KernelCheck
from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import is_plain_causal
from kvsift.cache.layer import DenseKV
from kvsift.cache.slots import SlotFormat
from kvsift.errors import first_line
from kvsift.native.layers import layers

_AMPERE = (8, 0)


@cache
def backend_for(device: torch.device) -> AttentionBackend:
    if device.type == "cpu" and layers():
        return CheckedBackend("C++", CppBackend())
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _AMPERE:
        return TORCH
    try:
        from kvsift.attention.triton_backend import TritonBackend
    except ImportError as error:
        warnings.warn(f"Attending with torch, which is slower: {error}", stacklevel=2)
        return TORCH
    return CheckedBackend("Triton", TritonBackend())


class CheckedBackend(AttentionBackend):
    """Runs a backend's kernels. If one fails to build or is wrong, warns and uses torch for all."""

    def __init__(self, name: str, kernels: AttentionBackend) -> None:
        self._name, self._kernels = name, kernels
        self._passed: set[tuple[str, KernelCheck]] = set()
        self._methods = vars(type(kernels)).keys()  # The rest are inherited from torch's backend.
        self.failed = False

    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        return not self.failed and self._kernels.can_capture(format, dtype)

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        if received is None and is_plain_causal(queries, kv, params):
            return TORCH.prefill(queries, kv, params)  # torch's fused kernel needs no check.
        check = _prefill_check(queries, kv, params)
        return self._run("prefill", check, queries, kv, params, received)

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        check = _prefill_check(queries, kv, params)
        return self._run("prefill_packed", check, queries, kv, params, bounds)

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        check = _prefill_check(queries, kv, params)
        return self._run("strongest_attention", check, queries, kv, params)

    def decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: AttentionMetadata,
        layer: int,
    ) -> Tensor:
        heads, bits = key.shape[1], metadata.format(layer).bits
        check = _check_for(heads, query.shape[1] // heads, query, value, params, bits)
        return self._run("decode", check, query, key, value, params, metadata, layer)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        heads = key.shape[1]
        check = _check_for(heads, query.shape[1] // heads, query, key, AttentionParams(1))
        return self._run("rotate", check, query, key, cos, sin)

    def _run(self, method: str, check: KernelCheck | None, *arguments: Any) -> Any:
        if method in self._methods and check is not None and not self.failed:
            try:
                if (method, check) not in self._passed:
                    self._verify(method, check)
                return getattr(self._kernels, method)(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a driver can raise anything.
                self.failed = True
                warnings.warn(
                    f"Attending with torch, which is slower, since the {self._name} kernel for "
                    f"{method} failed: {first_line(error)}",
                    stacklevel=2,
                )
        return getattr(TORCH, method)(*arguments)

    def _verify(self, method: str, check: KernelCheck) -> None:
        run = getattr(check, method)
        with torch.autocast(check.device.type, enabled=False):
            if not check.agree(run(self._kernels), run(TORCH)):
                raise ArithmeticError("its result differs from torch's")
        self._passed.add((method, check))


def _prefill_check(queries: Tensor, kv: DenseKV, params: AttentionParams) -> KernelCheck | None:
    # A batch is folded into the heads, so their number varies. No prefill kernel depends on it.
    return _check_for(2, queries.shape[1], queries, kv.values, params)


def _check_for(
    heads: int,
    group: int,
    query: Tensor,
    value: Tensor,
    params: AttentionParams,
    bits: int | None = None,
) -> KernelCheck | None:
    """Returns None for chunked and latent attention, which only the torch backend computes."""
    if params.chunked or not value.shape[-1]:
        return None
    sizes = heads, group, query.shape[-1], value.shape[-1]
    options = params.window, params.softcap, params.sinks is not None, bits
    return KernelCheck(query.device, query.dtype, *sizes, *options)
