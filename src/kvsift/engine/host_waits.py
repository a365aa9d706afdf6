"""Finding the operators that make the host wait for a device, which no CUDA graph can hold."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_INDEXING = ("index", "index_put", "index_put_")


class HostWaits(TorchDispatchMode):
    """Judges by the operator and its arguments, so it finds the same on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[str] = []

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.partition(".")[0]
        if _waits(name, operator.tags, args, kwargs or {}, result):
            self.operators.append(name)
        return result


def _waits(
    name: str, tags: list[torch.Tag], args: Any, kwargs: dict[str, Any], result: Any
) -> bool:
    if name in _INDEXING:
        return any(isinstance(own, Tensor) and own.dtype == torch.bool for own in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        asynchronous = kwargs.get("non_blocking") or args[2:] == (True,)
        return source.device.type != result.device.type and not asynchronous
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
