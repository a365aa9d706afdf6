"""Stand-ins for a few modules' `forward`, which give the same result faster or in less memory."""

import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from kvsift.models.patches import Patch
from kvsift.native import layers as native

_MLP_TOKENS = {"cpu": 1024}
_MLP_TOKENS_ON_GPU = 8192
_MOST_SPLIT_ROWS = 16
_BLOCK_OUTPUTS = 32
BLOCKED_ROWS = range(4, 16)
"""For so many rows, MKL on Intel copies a whole matrix first, but not a small block of it."""


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def blockwise_mlps(model: nn.Module) -> Iterator[Patch]:
    """Once the cache is small, the MLP's activations over a whole prompt are the peak."""
    for layer in decoder_layers(model):
        if isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
            yield mlp, "forward", partial(_in_blocks, mlp.forward)


def mlp_tokens(device: torch.device) -> int:
    return _MLP_TOKENS.get(device.type, _MLP_TOKENS_ON_GPU)


def _in_blocks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or args[0].ndim != 3:
        return forward(*args, **kwargs)
    hidden: Tensor = args[0]  # [1, tokens, width]
    blocks = hidden.split(mlp_tokens(hidden.device), dim=1)
    first = forward(blocks[0])
    if len(blocks) == 1:
        return first
    if not isinstance(first, Tensor):
        return forward(hidden)
    return torch.cat([first, *(forward(block) for block in blocks[1:])], dim=1)


def for_prefill(model: nn.Module) -> Iterator[Patch]:
    yield from blockwise_mlps(model)
    for module in _plain_linears(model):
        many = MethodType(wide_linear if blas_is_narrow() else nn.Linear.forward, module)
        few = _native(module)  # For a cut in an answer, or a short question.
        yield module, "forward", partial(_by_rows, few, many) if few else many


def _by_rows(
    few: Callable[[Tensor], Tensor], many: Callable[..., Tensor], inputs: Tensor
) -> Tensor:
    return (few if inputs.shape[:-1].numel() <= native.MOST_ROWS else many)(inputs)


def native_linears(model: nn.Module) -> Iterator[Patch]:
    return ((m, "forward", own) for m in _plain_linears(model) if (own := _native(m)))


def _native(module: nn.Linear) -> Callable[[Tensor], Tensor] | None:
    if module.in_features % native.WIDTH_MULTIPLE == 0 and (kernels := native.layers()):
        return partial(_native_linear, kernels, vars(module)["_parameters"])
    return None


def _native_linear(kernels: native.Layers, parameters: dict[str, Any], inputs: Tensor) -> Tensor:
    weight, bias = parameters["weight"], parameters["bias"]
    width = weight.shape[1]
    fits = inputs.shape[-1] == width and 0 < inputs.numel() <= native.MOST_ROWS * width
    if (
        fits
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        return kernels.linear(inputs.contiguous(), weight, bias)
    return F.linear(inputs, weight, bias)


def threaded_linears(model: nn.Module) -> Iterator[Patch]:
    """Linear layers with every thread reading their weights."""
    return ((m, "forward", MethodType(threaded_linear, m)) for m in _plain_linears(model))


def blocked_linears(model: nn.Module) -> Iterator[Patch]:
    """For a decode step of `BLOCKED_ROWS`."""
    if torch.backends.mkl.is_available() and not blas_is_serial():
        even = (m for m in _plain_linears(model) if m.out_features % _BLOCK_OUTPUTS == 0)
        yield from ((m, "forward", MethodType(blocked_linear, m)) for m in even)


def _plain_linears(model: nn.Module) -> Iterator[nn.Linear]:
    """Those in float32 on a CPU, which nothing else has taken over."""
    for module in model.modules():
        if (
            type(module) is nn.Linear
            and "forward" not in vars(module)
            and type(weight := module.weight) is nn.Parameter
            and (weight.device.type, weight.dtype) == ("cpu", torch.float32)
            and weight.is_contiguous()
        ):
            yield module


@cache
def blas_is_serial() -> bool:
    """On AMD processors MKL gives a product with few rows to a single thread."""
    listing = Path("/proc/cpuinfo")
    processor = listing.read_text() if listing.exists() else platform.processor()
    return torch.backends.mkl.is_available() and "AuthenticAMD" in processor


@cache
def blas_is_narrow() -> bool:
    """On AMD processors MKL also leaves AVX-512 unused, and oneDNN does not."""
    has_wide_vectors = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return blas_is_serial() and has_wide_vectors and torch.backends.mkldnn.is_available()


def wide_linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    few_rows = inputs.numel() <= _MOST_SPLIT_ROWS * module.in_features
    plain = inputs.is_cpu and inputs.dtype == module.weight.dtype == torch.float32
    if few_rows or not plain or torch.is_autocast_enabled("cpu"):
        return F.linear(inputs, module.weight, module.bias)
    return torch.ops.mkldnn._linear_pointwise(inputs, module.weight, module.bias, "none", [], "")


def blocked_linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    outputs, width = module.weight.shape
    blocks = module.weight.view(-1, _BLOCK_OUTPUTS, width)
    result = torch.bmm(inputs.reshape(-1, width).expand(len(blocks), -1, -1), blocks.mT)
    result = result.transpose(0, 1).reshape(*inputs.shape[:-1], outputs)
    return result if module.bias is None else result + module.bias


def threaded_linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    outputs, width = weight.shape
    rows = inputs.numel() // width
    if not 0 < rows <= _MOST_SPLIT_ROWS:
        return F.linear(inputs, weight, bias)
    vectors = inputs.reshape(rows, width).contiguous()
    parts = _parts(outputs, torch.get_num_threads())
    result = torch.bmm(weight.view(parts, -1, width), vectors.T.expand(parts, width, rows))
    result = result.view(outputs, rows).T.contiguous()
    result = result.view(*inputs.shape[:-1], outputs)
    return result if bias is None else result + bias


@cache
def _parts(outputs: int, threads: int) -> int:
    return max(parts for parts in range(1, threads + 1) if outputs % parts == 0)
