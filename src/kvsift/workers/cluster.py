"""Workers on a Ray cluster. Results come back to this process, which alone writes files."""

import logging
import os
import socket
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice, starmap
from typing import Any, NamedTuple, TypeVar

import huggingface_hub
import ray

from kvsift.errors import KvsiftError, first_line
from kvsift.models.loading import Checkpoint, quieten
from kvsift.workers.local import Loaded, Workers

T = TypeVar("T")

_MOST_DEATHS = 3  # On one job, which is then taken for their cause.
_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 60


class _Job(NamedTuple):
    number: int
    arguments: tuple[Any, ...]


class _Actor:
    def __init__(self, loading: dict[str, Any], token: str | None) -> None:
        self._loading = loading
        if token:
            os.environ.setdefault("HF_TOKEN", token)

    @cached_property
    def _loaded(self) -> Loaded:
        quieten(progress_bars=False)
        return Loaded.of(Checkpoint.open(**self._loading, evicts=False))

    def ready(self) -> None:
        """Answers once the cluster has found it a place."""

    def run(self, function: Callable[..., T], job: tuple[Any, ...]) -> tuple[T, list[str]]:
        with warnings.catch_warnings(record=True) as caught:
            result = function(self._loaded, *job)
        return result, [str(w.message) for w in caught if w.category is UserWarning]


def placement(
    nodes: list[dict[str, float]], device: str, count: int | None
) -> tuple[int, int, int]:
    """How many workers, and each one's cores and GPUs. A worker lies on one node."""
    with_gpus = [] if device == "cpu" else [own for own in nodes if own.get("GPU", 0) >= 1]
    if device.startswith("cuda") and not with_gpus:
        return count or 1, 1, 1  # The autoscaler starts nodes for what is asked.
    if device == "auto" and not with_gpus:
        message = "The Ray cluster has no GPU now, so its CPUs do the work."
        warnings.warn(
            f"{message} If its GPU nodes are scaled to zero, add --device cuda.", stacklevel=2
        )
    if not (usable := [own for own in with_gpus or nodes if own.get("CPU", 0) >= 1]):
        raise KvsiftError("The Ray cluster has no node with a CPU to work on.")
    gpus = [int(own["GPU"]) for own in usable] if with_gpus else []
    room = sum(gpus) or sum(int(own["CPU"]) for own in usable)
    count = count or sum(gpus) or len(usable)
    if count > room:
        kind = "GPUs" if gpus else "cores"
        raise KvsiftError(f"--workers {count} is more than the Ray cluster's {room} {kind}.")
    each = max((n for n in range(1, room + 1) if sum(own // n for own in gpus) >= count), default=0)
    sharing = [own // each for own in gpus] if each else [-(-count // len(usable))] * len(usable)
    cores = min(int(own["CPU"]) // n for own, n in zip(usable, sharing, strict=True) if n)
    return count, cores if each else max(1, cores), each


class Cluster(Workers):
    def __init__(self, loading: dict[str, Any], count: int | None) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, cores, gpus = placement(nodes, loading["device"], count)
        self._actor: Any = ray.remote(_Actor).options(num_cpus=cores, num_gpus=gpus)
        self._loading = loading
        # Only a model on the Hub can need it.
        self._token = None if os.path.exists(loading["name"]) else huggingface_hub.get_token()
        self._idle: deque[Any] = deque()
        self._busy: dict[Any, tuple[Any, _Job | None]] = {}  # No job while it is starting.
        for _ in range(count):
            self._start()

    def map(
        self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        fresh = starmap(_Job, enumerate(jobs))
        waiting = deque(islice(fresh, 1))  # Jobs are made as they are needed, since some are large.
        deaths: Counter[int | None] = Counter()
        while waiting or any(job for _, job in self._busy.values()):
            while waiting and self._idle:
                actor, next_job = self._idle.popleft(), waiting.popleft()
                self._busy[actor.run.remote(function, next_job.arguments)] = actor, next_job
                waiting.extend(islice(fresh, int(not waiting)))
            answer = self._next_answer()
            actor, job = self._busy.pop(answer)
            try:
                reply = ray.get(answer)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                ray.kill(actor)
                deaths[culprit := job.number if job else None] += 1
                self._replace(error, deaths[culprit])
                waiting.extendleft([job] if job else [])
                continue
            if job is None:
                self._idle.append(actor)
                continue
            self._idle.appendleft(actor)  # First, since it has the model loaded.
            result, messages = reply
            for message in messages:
                warnings.warn(message, stacklevel=1)
            yield job.number, result

    def _next_answer(self) -> Any:
        while not (done := ray.wait(list(self._busy), timeout=_PATIENCE_SECONDS)[0]):
            if not any(job for _, job in self._busy.values()):
                warnings.warn("Waiting for the Ray cluster to start a worker.", stacklevel=1)
        return done[0]

    def _start(self) -> None:
        # No job goes to it until it is ready, so none waits on a node that never comes back.
        actor = self._actor.remote(self._loading, self._token)
        self._busy[actor.ready.remote()] = actor, None

    def _replace(self, error: Exception, deaths: int) -> None:
        if deaths >= _MOST_DEATHS:
            raise KvsiftError(
                f"Ray's workers died {deaths} times on the same job ({first_line(error)}). "
                "What was finished is kept, and the same command goes on from there."
            ) from error
        warnings.warn("A Ray worker died, and its job goes to another.", stacklevel=1)
        self._start()


@contextmanager
def connected(address: str, checkpoint: Checkpoint, count: int | None) -> Iterator[Cluster]:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        if host and port.isdecimal():  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise KvsiftError(f"Cannot reach Ray at {address!r}: {first_line(error)}") from error
    loading = {
        "name": _anywhere(checkpoint.name),
        "revision": checkpoint.commit or checkpoint.revision,
        "adapter": checkpoint.adapter and _anywhere(checkpoint.adapter),
        "quantize": checkpoint.quantize,
        "template_args": checkpoint.prompts.arguments,
    }
    try:
        yield Cluster(loading | checkpoint.asked, count)
    finally:
        ray.shutdown()


def _anywhere(name: str) -> str:
    """A worker starts in another folder."""
    return os.path.abspath(name) if os.path.exists(name) else name
