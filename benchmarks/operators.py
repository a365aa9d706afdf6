"""Counts torch's operators, each of which is about one kernel launch on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode


class _Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.count += 1
        return operator(*args, **(kwargs or {}))


@contextmanager
def counting_operators(owner: object, name: str) -> Iterator[list[int]]:
    """Gives a list that grows by the operators of each call of that method, views included."""
    counts, method = list[int](), getattr(owner, name)

    def counted(*args: Any, **kwargs: Any) -> Any:
        with _Counter() as counter:
            result = method(*args, **kwargs)
        counts.append(counter.count)
        return result

    with mock.patch.object(owner, name, counted):
        yield counts
