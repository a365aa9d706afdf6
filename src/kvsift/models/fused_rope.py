"""One kernel for the rotary embedding, in attention modules whose own function is seen to agree."""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.attention.backend import TORCH
from kvsift.attention.checked import backend_for
from kvsift.models.patches import Patch

_NAME = "apply_rotary_pos_emb"


def fused_ropes(model: nn.Module) -> Iterator[Patch]:
    forwards: dict[type, FunctionType | None] = {}
    for module in model.modules():
        if type(module) not in forwards:
            forwards[type(module)] = _with_fused_rope(type(module).forward)
        if (forward := forwards[type(module)]) and "forward" not in vars(module):
            yield module, "forward", MethodType(forward, module)


def _with_fused_rope(forward: Any) -> FunctionType | None:
    """A copy of `forward` with globals of its own, so that no other model is affected."""
    if not isinstance(forward, FunctionType):
        return None
    names, closure = forward.__globals__, forward.__closure__
    if wrapped := getattr(forward, "__wrapped__", None):  # A decorator holds it in its closure.
        if not (closure and (inner := _with_fused_rope(wrapped))):
            return None
        closure = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in closure)
    elif _NAME in forward.__code__.co_names and _agrees(names.get(_NAME)):
        names = names | {_NAME: partial(_rotate, names[_NAME])}
    else:
        return None
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, closure)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _agrees(own: Any) -> bool:
    """Some families pair neighbouring dimensions, or take one tensor at a time."""
    numbers = torch.linspace(0, 99, 96, device="cpu", dtype=torch.float32).sin().view(2, 2, 3, 8)
    sample = numbers[:1], numbers[1:], numbers[0, :1].flip(-1), numbers[1, :1].flip(-1)
    try:
        return all(map(torch.allclose, own(*sample), TORCH.rotate(*sample)))
    except (TypeError, RuntimeError):
        return False


def _rotate(own: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
    if not options and len(tensors) == 4:
        query, key, cos, _ = tensors
        whole = query.ndim == 4 and cos.ndim == 3 and cos.shape[1:] == query.shape[2:]
        if whole and query.dtype == key.dtype == cos.dtype:
            return backend_for(query.device).rotate(*tensors)
    return own(*tensors, **options)
