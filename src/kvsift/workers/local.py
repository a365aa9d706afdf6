"""Runs jobs that need the loaded model, in this process or on a Ray cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from kvsift.engine.checkpoint import Checkpoint
from kvsift.engine.model import Description, Model
from kvsift.errors import KvsiftError, require_count, require_extra

T = TypeVar("T")

Progress = Callable[[str, int, int], None]
"""A callback that takes a task's description, the amount done and the total."""


@dataclass
class Loaded:
    """The model, and anything else that a worker keeps between jobs."""

    model: Model
    kept: dict[object, Any] = field(default_factory=dict)

    def once(self, key: object, make: Callable[[], T]) -> T:
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]


class Workers(ABC):
    @abstractmethod
    def map(
        self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        """Yields each job's index and `function(loaded, *job)`, in any order."""

    def call(self, function: Callable[..., T], *job: Any) -> T:
        ((_, result),) = self.map(function, [job])
        return result

    def describe(self) -> Description:
        return self.call(lambda loaded: loaded.model.describe())


class ThisProcess(Workers):
    def __init__(self, load: Callable[[], Loaded]) -> None:
        self._load = cache(load)

    def map(
        self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        return ((index, function(self._load(), *job)) for index, job in enumerate(jobs))


def open_workers(
    checkpoint: Checkpoint, ray: str | None, count: int | None
) -> AbstractContextManager[Workers]:
    """Opens this process or a Ray cluster as the workers. The weights load with the first job."""
    if count is not None:
        require_count("--workers", count, 1)
        if ray is None:
            raise KvsiftError("--workers counts a Ray cluster's workers. Add --ray ADDRESS.")
    if ray is None:
        return nullcontext(ThisProcess(lambda: Loaded(checkpoint.load())))
    require_extra("--ray", "ray", "ray")
    from kvsift.workers.cluster import connected

    return connected(ray, checkpoint, count)
