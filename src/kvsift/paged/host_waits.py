"""Finds operators that make the host wait for the device. A graph cannot capture those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = ("tolist", "numpy", "__array__")
_INDEXING = ("index", "index_put", "index_put_")


@contextmanager
def host_waits() -> Iterator[list[str]]:
    """Yields a list that collects the name of each waiting operator, on a CPU as on a GPU."""
    names: list[str] = []

    class Reads(TorchFunctionMode):
        """Catches the tensor methods that, on a CPU, read values without calling an operator."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if (name := getattr(func, "__name__", "")) in _READS:
                names.append(name)
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            name = func.__name__.partition(".")[0]
            if _waits(name, func.tags, args, kwargs or {}, result):
                names.append(name)
            return result

    with Operators(), Reads():
        yield names


def _waits(name: str, tags: list[torch.Tag], args: Any, kwargs: Any, result: Any) -> bool:
    if name in _INDEXING:
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        asynchronous = kwargs.get("non_blocking") or args[2:] == (True,)
        return source.device.type != result.device.type and not asynchronous
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
