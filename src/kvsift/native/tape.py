"""A CPU's counterpart of a CUDA graph. It replays calls on the same memory, with no model code."""

import ctypes
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kvsift.native.build import recording
from kvsift.native.layers import is_dense_float32, layers

_aten = torch.ops.aten
_NO_WORK = {_aten.empty, _aten.empty_like, _aten.new_empty, _aten._unsafe_view}
_ELEMENTWISE = {_aten.add.Tensor: "add", _aten.mul.Tensor: "multiply", _aten.silu.default: "silu"}


class Tape(TorchDispatchMode):
    """Records C++ kernel calls and torch operators. Consecutive kernels replay in one C call."""

    def __init__(self) -> None:
        super().__init__()
        if (kernels := layers()) is None:
            raise RuntimeError("A tape needs the C++ kernels.")
        self._kernels = kernels
        self._calls: list[Callable[[], object]] = []
        self._pending = array("Q")  # The addresses of each kernel and of its arguments, in pairs.
        self._kept_alive: list[object] = []

    def record(self, run: Callable[[], Tensor]) -> Tensor:
        recording.tape = self._add_kernel
        try:
            with self:
                return run()
        finally:
            recording.tape = None
            self._flush_kernels()

    def replay(self) -> None:
        for call in self._calls:
            call()

    def _add_kernel(self, function: Any, arguments: bytes, tensors: object) -> None:
        for pointer in (function, ctypes.c_char_p(arguments)):
            self._pending.append(ctypes.cast(pointer, ctypes.c_void_p).value or 0)
        self._kept_alive.append((arguments, tensors))

    def _flush_kernels(self) -> None:
        if self._pending:
            run = partial(self._kernels.run_all, self._pending.tobytes(), len(self._pending) // 2)
            self._calls.append(run)
            del self._pending[:]

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        alike = (is_dense_float32(operand) and operand.shape == args[0].shape for operand in args)
        if operator in _ELEMENTWISE and not kwargs and all(alike):
            return self._kernels.elementwise(_ELEMENTWISE[operator], *args)
        result = operator(*args, **(kwargs or {}))
        reshapes = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not (reshapes or operator.overloadpacket in _NO_WORK):
            # Record aliases, since a later operator may change the tensors' shapes in place.
            args, kwargs, out = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
            self._flush_kernels()
            self._calls.append(partial(_run_into, tree_leaves(out), operator, args, kwargs))
        return result


def _run_into(targets: list[Any], operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
    result = operator(*args, **kwargs)
    results = [result] if isinstance(result, Tensor) else tree_leaves(result)
    for target, source in zip(targets, results, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
