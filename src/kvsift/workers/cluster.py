"""Runs jobs on a Ray cluster. Results return to this process, the only one that writes files."""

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

from kvsift.engine.checkpoint import Checkpoint
from kvsift.errors import KvsiftError, first_line
from kvsift.integrations.loading import open_checkpoint, quieten
from kvsift.workers.local import Loaded, Workers

T = TypeVar("T")

_MAX_DEATHS = 3  # After this many workers die on one job, the job is taken to be the cause.
_CONNECT_SECONDS = 10
_WARN_AFTER_SECONDS = 60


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
        return Loaded(open_checkpoint(**self._loading, evicts=False).load())

    def ready(self) -> None:
        """Does nothing, but returns only once the cluster has scheduled this actor."""

    def run(self, function: Callable[..., T], job: tuple[Any, ...]) -> tuple[T, list[str]]:
        with warnings.catch_warnings(record=True) as caught:
            result = function(self._loaded, *job)
        return result, [str(w.message) for w in caught if w.category is UserWarning]


def placement(
    nodes: list[dict[str, float]], device: str, count: int | None
) -> tuple[int, int, int]:
    """Returns (workers, cores for each, GPUs for each). No worker spans two nodes."""
    with_gpus = [] if device == "cpu" else [node for node in nodes if node.get("GPU", 0) >= 1]
    if device.startswith("cuda") and not with_gpus:
        return count or 1, 1, 1  # The autoscaler starts nodes to meet the request.
    if device == "auto" and not with_gpus:
        message = "The Ray cluster has no GPU now, so its CPUs do the work."
        warnings.warn(
            f"{message} If its GPU nodes are scaled to zero, add --device cuda.", stacklevel=2
        )
    if not (usable := [node for node in with_gpus or nodes if node.get("CPU", 0) >= 1]):
        raise KvsiftError("The Ray cluster has no node with a CPU to work on.")
    gpus = [int(node["GPU"]) for node in usable] if with_gpus else []
    capacity = sum(gpus) or sum(int(node["CPU"]) for node in usable)
    count = count or sum(gpus) or len(usable)
    if count > capacity:
        kind = "GPUs" if gpus else "cores"
        raise KvsiftError(f"--workers {count} is more than the Ray cluster's {capacity} {kind}.")
    sizes = (size for size in range(1, capacity + 1) if sum(n // size for n in gpus) >= count)
    gpus_each, even_split = max(sizes, default=0), -(-count // len(usable))
    per_node = [n // gpus_each for n in gpus] if gpus_each else [even_split] * len(usable)
    cores = min(int(node["CPU"]) // n for node, n in zip(usable, per_node, strict=True) if n)
    return count, cores if gpus_each else max(1, cores), gpus_each


class Cluster(Workers):
    def __init__(self, loading: dict[str, Any], count: int | None) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, cores, gpus = placement(nodes, loading["device"], count)
        self._actor: Any = ray.remote(_Actor).options(num_cpus=cores, num_gpus=gpus)
        self._loading = loading
        # Only a model on the Hub can need the token.
        self._token = None if os.path.exists(loading["name"]) else huggingface_hub.get_token()
        self._idle: deque[Any] = deque()
        self._busy: dict[Any, tuple[Any, _Job | None]] = {}  # A starting actor has no job.
        for _ in range(count):
            self._start()

    def map(
        self, function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T]]:
        upcoming = starmap(_Job, enumerate(jobs))
        waiting = deque(islice(upcoming, 1))  # Jobs are made on demand, since some are large.
        deaths: Counter[int | None] = Counter()
        while waiting or any(job for _, job in self._busy.values()):
            while waiting and self._idle:
                actor, next_job = self._idle.popleft(), waiting.popleft()
                self._busy[actor.run.remote(function, next_job.arguments)] = actor, next_job
                waiting.extend(islice(upcoming, int(not waiting)))
            future = self._wait_for_any()
            actor, job = self._busy.pop(future)
            try:
                reply = ray.get(future)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                ray.kill(actor)
                deaths[job_number := job.number if job else None] += 1
                self._replace(error, deaths[job_number])
                waiting.extendleft([job] if job else [])
                continue
            if job is None:
                self._idle.append(actor)
                continue
            self._idle.appendleft(actor)  # Prefer this actor, which has the model loaded.
            result, messages = reply
            for message in messages:
                warnings.warn(message, stacklevel=1)
            yield job.number, result

    def _wait_for_any(self) -> Any:
        while not (done := ray.wait(list(self._busy), timeout=_WARN_AFTER_SECONDS)[0]):
            if not any(job for _, job in self._busy.values()):
                warnings.warn("Waiting for the Ray cluster to start a worker.", stacklevel=1)
        return done[0]

    def _start(self) -> None:
        # An actor gets no job until it is ready, so none waits on a node that never comes back.
        actor = self._actor.remote(self._loading, self._token)
        self._busy[actor.ready.remote()] = actor, None

    def _replace(self, error: Exception, deaths: int) -> None:
        if deaths >= _MAX_DEATHS:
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
        "name": _absolute_if_local(checkpoint.name),
        "revision": checkpoint.commit or checkpoint.revision,
        "adapter": checkpoint.adapter and _absolute_if_local(checkpoint.adapter),
        "quantize": checkpoint.quantize,
        "template_args": checkpoint.prompts.arguments,
        "chat_template": checkpoint.chat_template,
    }
    try:
        yield Cluster(loading | checkpoint.asked, count)
    finally:
        ray.shutdown()


def _absolute_if_local(name: str) -> str:
    """Makes a local path absolute, since a worker starts in another folder."""
    return os.path.abspath(name) if os.path.exists(name) else name
