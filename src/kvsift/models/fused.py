"""Replaces a model's RMS norms and RoPE by one kernel each, where a trial shows that they agree.

In a decode step, their many small operators cost more to launch than to run.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvsift.attention.backend import TORCH
from kvsift.attention.checked import backend_for
from kvsift.models.running import Patch
from kvsift.native.layers import is_dense_float32, layers

_ROPE_FUNCTION = "apply_rotary_pos_emb"


def fused_norms(model: nn.Module) -> Iterator[Patch]:
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None)
        if isinstance(epsilon, float) and _is_plain_norm(module) and _norm_agrees(module):
            yield module, "forward", partial(_rms_norm, module)


def _is_plain_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return (
        type(module).__name__.endswith("RMSNorm")
        and "forward" not in vars(module)
        and type(weight) is nn.Parameter
        and weight.ndim == 1
        and (weight.is_cuda or is_dense_float32(weight))
    )


def _rms_norm(module: Any, hidden: Tensor, *more: Tensor) -> Tensor:
    weight, epsilon = vars(module)["_parameters"]["weight"], module.variance_epsilon
    if more or hidden.dtype != weight.dtype or hidden.shape[-1:] != weight.shape:
        return type(module).forward(module, hidden, *more)
    if hidden.is_cpu and is_dense_float32(weight) and (kernels := layers()):
        return kernels.rms_norm(hidden.contiguous(), weight, epsilon)
    return F.rms_norm(hidden, weight.shape, weight, epsilon)


def _norm_agrees(module: nn.Module) -> bool:
    """Tries the fused norm. Some families add 1 to the weight, and some normalise in groups."""
    weight = module.get_parameter("weight")
    sample = torch.linspace(-1, 3, 2 * len(weight), device=weight.device).view(1, 2, -1).to(weight)
    try:
        expected = type(module).forward(module, sample)
    except TypeError:  # A gated norm needs a second input.
        return False
    fused, tolerance = _rms_norm(module, sample), 4 * torch.finfo(weight.dtype).eps
    return expected.dtype == fused.dtype and torch.allclose(expected, fused, tolerance, 1e-6)


def fused_ropes(model: nn.Module) -> Iterator[Patch]:
    kinds = {type(module) for module in model.modules()}
    forwards = {kind: _with_fused_rope(kind.forward) for kind in kinds}
    for module in model.modules():
        if (forward := forwards[type(module)]) and "forward" not in vars(module):
            yield module, "forward", MethodType(forward, module)


def _with_fused_rope(forward: Any) -> FunctionType | None:
    """Returns a copy of `forward` that calls the RoPE kernel, or None if it has no such RoPE.

    transformers calls RoPE as a global function. The copy has separate globals, since to replace
    the real one would affect every model of the family, in every thread.
    """
    if not isinstance(forward, FunctionType):
        return None
    names, closure = forward.__globals__, forward.__closure__
    if wrapped := getattr(forward, "__wrapped__", None):
        # A decorator holds the real `forward` in its closure.
        if not (closure and (inner := _with_fused_rope(wrapped))):
            return None
        closure = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in closure)
    elif _ROPE_FUNCTION in forward.__code__.co_names and _rope_agrees(names.get(_ROPE_FUNCTION)):
        names = names | {_ROPE_FUNCTION: partial(_rotate, names[_ROPE_FUNCTION])}
    else:
        return None
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, closure)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _rope_agrees(original: Any) -> bool:
    """Tries a family's RoPE. Some pair neighbouring dimensions, or take one tensor at a time."""
    numbers = torch.linspace(0, 99, 96, device="cpu", dtype=torch.float32).sin().view(2, 2, 3, 8)
    sample = numbers[:1], numbers[1:], numbers[0, :1].flip(-1), numbers[1, :1].flip(-1)
    try:
        return all(map(torch.allclose, original(*sample), TORCH.rotate(*sample)))
    except (TypeError, RuntimeError):
        return False


def _rotate(original: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    if not options and len(tensors) == 4:
        query, key, cos, _ = tensors
        rotates_all_dims = query.ndim == 4 and cos.ndim == 3 and cos.shape[1:] == query.shape[2:]
        if rotates_all_dims and query.dtype == key.dtype == cos.dtype:
            return backend_for(query.device).rotate(*tensors)
    return original(*tensors, **options)
