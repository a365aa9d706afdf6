"""Replaces a few modules' `forward` with versions that are faster or use less memory."""

import platform
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from kvsift.models.running import Patch
from kvsift.native.layers import MOST_ROWS, WIDTH_MULTIPLE, is_dense_float32, layers

_MLP_TOKENS = {"cpu": 1024}
_MLP_TOKENS_ON_GPU = 8192
_BLOCK_OUTPUTS = 32
_ONEDNN_ROW_MULTIPLE, _ONEDNN_MAX_ROWS = 64, 1024


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def mlp_tokens(device: torch.device) -> int:
    """Returns how many tokens an MLP takes at once. The limit keeps the peak memory low."""
    return _MLP_TOKENS.get(device.type, _MLP_TOKENS_ON_GPU)


def for_prefill(model: nn.Module) -> Iterator[Patch]:
    for layer in decoder_layers(model):
        if isinstance(mlp := getattr(layer, "mlp", None), nn.Module):
            yield mlp, "forward", partial(_mlp_in_blocks, mlp.forward)
    for module in _cpu_linears(model, nn.Linear, Conv1D):
        yield module, "forward", partial(_prefill_linear, module)
    for module in model.modules():
        if type(module) in (nn.GELU, GELUActivation):  # torch runs these with oneDNN too.
            yield module, "forward", partial(_in_few_shapes, module.forward)


def for_decode(model: nn.Module) -> Iterator[Patch]:
    for module in _cpu_linears(model, nn.Linear):
        if module.weight.dtype == torch.float32:
            yield module, "forward", partial(_decode_linear, vars(module)["_parameters"])


def _cpu_linears(model: nn.Module, *kinds: type) -> Iterator[Any]:
    """Yields the linear layers on a CPU whose `forward` and weight nothing else has replaced."""
    for module in model.modules():
        if type(module) in kinds and "forward" not in vars(module):
            parameters = vars(module)["_parameters"]
            weight = parameters.get("weight")
            if type(weight) is nn.Parameter and weight.is_cpu and "bias" in parameters:
                yield module


def _mlp_in_blocks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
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


def _prefill_linear(module: Any, inputs: Tensor) -> Tensor:
    forward, weight = partial(type(module).forward, module), module.weight
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if dtype != torch.float32 or type(module) is not nn.Linear:
        return _in_few_shapes(forward, inputs) if onednn_multiplies(dtype) else forward(inputs)
    if inputs.shape[:-1].numel() <= MOST_ROWS:  # This is a late cut, or a short question.
        return _decode_linear(vars(module)["_parameters"], inputs)
    if mkl_skips_avx512() and _all_dense_float32(inputs.contiguous(), weight, module.bias):
        linear = torch.ops.mkldnn._linear_pointwise
        return _in_few_shapes(lambda x: linear(x, weight, module.bias, "none", [], ""), inputs)
    return forward(inputs)


def _in_few_shapes(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Runs a row-wise `forward` on [..., width] `inputs`, in blocks padded to a few row counts.

    oneDNN keeps a primitive for each shape that it meets: about 2.5 MiB for each prompt length.
    """
    if not (inputs.is_cpu and inputs.numel()):
        return forward(inputs)

    def padded(block: Tensor) -> Tensor:
        count = len(block)
        padding = -count % min(_ONEDNN_ROW_MULTIPLE, 1 << (count - 1).bit_length())
        return forward(F.pad(block, (0, 0, 0, padding)) if padding else block.contiguous())[:count]

    rows = inputs.reshape(-1, inputs.shape[-1])
    first, *others = rows.split(_ONEDNN_MAX_ROWS)
    result = padded(first)
    if others:  # `torch.cat` would hold the result twice.
        outputs = chain([result], map(padded, others))
        result = result.new_empty(len(rows), result.shape[1])
        for target, output in zip(result.split(_ONEDNN_MAX_ROWS), outputs, strict=True):
            target.copy_(output)
    return result.view(*inputs.shape[:-1], -1)


def _decode_linear(parameters: dict[str, Any], inputs: Tensor) -> Tensor:
    weight, bias = parameters["weight"], parameters["bias"]
    outputs, width = weight.shape
    rows, inputs = inputs.numel() // width, inputs.contiguous()
    fits = 0 < rows <= MOST_ROWS and inputs.shape[-1] == width
    if fits and _all_dense_float32(inputs, weight, bias) and not torch.is_autocast_enabled("cpu"):
        if width % WIDTH_MULTIPLE == 0 and (kernels := layers()):
            return kernels.linear(inputs, weight, bias)
        if outputs % _BLOCK_OUTPUTS == 0 and rows in slow_mkl_rows():
            blocks = weight.view(-1, _BLOCK_OUTPUTS, width)
            result = torch.bmm(inputs.view(rows, width).expand(len(blocks), -1, -1), blocks.mT)
            result = result.transpose(0, 1).reshape(*inputs.shape[:-1], outputs)
            return result if bias is None else result + bias
    return F.linear(inputs, weight, bias)


def _all_dense_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    plain_bias = bias is None or (is_dense_float32(bias) and bias.shape == weight.shape[:1])
    return plain_bias and is_dense_float32(inputs) and is_dense_float32(weight)


@cache
def _mkl_on_amd() -> bool:
    listing = Path("/proc/cpuinfo")
    processor = listing.read_text() if listing.exists() else platform.processor()
    return torch.backends.mkl.is_available() and "AuthenticAMD" in processor


def slow_mkl_rows() -> range:
    """Returns the row counts for which MKL is faster on a batch of blocks than on a whole matrix.

    On AMD it gives the whole product to one thread. On Intel it first copies the whole matrix.
    """
    if _mkl_on_amd():
        return range(1, MOST_ROWS + 1)
    return range(4, 16) if torch.backends.mkl.is_available() else range(0)


@cache
def mkl_skips_avx512() -> bool:
    """Returns whether this is an AMD processor whose AVX-512 oneDNN uses and MKL does not."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and _mkl_on_amd() and torch.backends.mkldnn.is_available()


@cache
def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Returns whether torch gives this processor's matrix products in `dtype` to oneDNN."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if name is None or not torch.backends.mkldnn.is_available():
        return False
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())
