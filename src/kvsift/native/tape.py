"""A CPU's counterpart of a CUDA graph. It replays calls on the same memory, with no model code."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_NO_WORK = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten._unsafe_view}
# Most of a layer's other operators, which can write their result in place.
_WITH_OUT: dict[Any, Any] = {_aten.add.Tensor: torch.add, _aten.mul.Tensor: torch.mul}


class _Recording(threading.local):
    tape: "Tape | None" = None


recording = _Recording()


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Callable[[], object]] = []
        self._held: list[object] = []

    def record(self, run: Callable[[], Tensor]) -> Tensor:
        recording.tape = self
        try:
            with self:
                return run()
        finally:
            recording.tape = None

    def add(self, call: Callable[[], object], uses: object) -> None:
        self._calls.append(call)
        self._held.append(uses)

    def replay(self) -> None:
        for call in self._calls:
            call()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        reshapes = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not (reshapes or operator.overloadpacket in _NO_WORK):
            # Aliases, since a later operator may change these tensors' shapes in place.
            args, kwargs, out = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
            if operator in _WITH_OUT:
                self._calls.append(partial(_WITH_OUT[operator], *args, **kwargs, out=out))
            else:
                self._calls.append(partial(_into, tree_leaves(out), operator, args, kwargs))
        return result


def _into(targets: list[Any], operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    result = operator(*args, **kwargs)
    results = [result] if isinstance(result, Tensor) else tree_leaves(result)
    for target, own in zip(targets, results, strict=True):
        if isinstance(target, Tensor):
            target.copy_(own)
