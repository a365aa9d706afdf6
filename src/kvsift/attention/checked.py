"""Kernels that are trusted only once they have agreed with the torch backend on this machine."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.cpp_backend import CppBackend
from kvsift.attention.metadata import AttentionMetadata
from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import is_plain_causal
from kvsift.attention.trials import Trial
from kvsift.cache.dense import DenseKV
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
    """If one kernel fails to build or differs, all give way to torch, with one warning."""

    def __init__(self, name: str, kernels: AttentionBackend) -> None:
        self._name, self._kernels = name, kernels
        self._passed: set[tuple[str, Trial]] = set()
        self._methods = vars(type(kernels)).keys()  # The others are torch's.
        self.failed = False

    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        return not self.failed and self._kernels.can_capture(format, dtype)

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        if received is None and is_plain_causal(queries, kv, params):
            return TORCH.prefill(queries, kv, params)  # Its fused kernel needs no build or trial.
        trial = _trial(queries, kv.keys[None], kv.values, params)
        return self._run("prefill", trial, queries, kv, params, received)

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        trial = _trial(queries, kv.keys[None], kv.values, params)
        return self._run("prefill_packed", trial, queries, kv, params, bounds)

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        trial = _trial(queries, kv.keys[None], kv.values, params)
        return self._run("strongest_attention", trial, queries, kv, params)

    def decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: AttentionMetadata,
        layer: int,
    ) -> Tensor:
        group, bits = query.shape[1] // key.shape[1], metadata.format(layer).bits
        trial = _trial(query, key, value, params, group, bits)
        return self._run("decode", trial, query, key, value, params, metadata, layer)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        trial = _trial(query, key, key, AttentionParams(1), query.shape[1] // key.shape[1])
        return self._run("rotate", trial, query, key, cos, sin)

    def _run(self, method: str, trial: Trial | None, *arguments: Any) -> Any:
        if method in self._methods and trial is not None and not self.failed:
            try:
                if (method, trial) not in self._passed:
                    self._check(method, trial)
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

    def _check(self, method: str, trial: Trial) -> None:
        run = getattr(trial, method)
        with torch.autocast(trial.device.type, enabled=False):
            if not trial.agree(run(self._kernels), run(TORCH)):
                raise ArithmeticError("its result differs from torch's")
        self._passed.add((method, trial))


def _trial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    group: int | None = None,
    bits: int | None = None,
) -> Trial | None:
    """key is [rows, heads, tokens, dim]. With no `group`, query is [heads, group, new, dim].

    None for chunked and latent attention, which only torch computes.
    """
    if params.chunked or not value.shape[-1]:
        return None
    sizes = key.shape[1], group or query.shape[1], key.shape[-1], value.shape[-1]
    options = params.window, params.softcap, params.sinks is not None, bits
    return Trial(query.device, query.dtype, *sizes, *options)
