"""The jobs that are writing, as one batch that they join and leave between steps."""

import logging

import torch
from torch import Tensor

from kvsift.cache.manager import Store
from kvsift.cache.sequence import Row
from kvsift.engine.batch import SiftedBatch
from kvsift.engine.prefix_cache import PrefixCache
from kvsift.errors import KvsiftError
from kvsift.serve.job import Job
from kvsift.serve.protocol import ApiError


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError(503, "The server ran out of memory on this request.", "out_of_memory")
    if isinstance(error, KvsiftError):
        return ApiError(400, str(error))
    logging.getLogger("kvsift").error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")


class Decoding:
    def __init__(self, batch: SiftedBatch, shelf: PrefixCache) -> None:
        """`batch` is empty, and stays open."""
        self.jobs: list[Job] = []
        self._batch, self._shelf = batch, shelf

    @property
    def kv_bytes(self) -> int:
        return self._batch.cache._store.kv_bytes

    def join(self, job: Job, row: Row) -> None:
        self._hold([*self.jobs, job], [*self._rows(), row])

    def step(self) -> int:
        """Give each job its next token. Returns how many got one."""
        try:
            logits = self._batch.step(_last_tokens(self.jobs)).split(1)
            chosen = [job.writer.choose(own) for job, own in zip(self.jobs, logits, strict=True)]
        except Exception as error:
            failure = as_api_error(error)
        else:
            for job, token in zip(self.jobs, torch.cat(chosen)[:, 0].tolist(), strict=True):
                job.put(token)
            return len(chosen)
        # Where each works alone, it is their sum that is too much, and the newest gives way.
        failing = [job for at, job in enumerate(self.jobs) if self._fails_alone(at)]
        for job in failing or self.jobs[-1:]:
            job.fail(failure)
        return 0

    def release(self) -> None:
        """Let go of the jobs that are over, and shelve what a next turn could go on from."""
        if not any(over := [job.over for job in self.jobs]):
            return
        staying = []
        for job, row, leaves in zip(self.jobs, self._rows(), over, strict=True):
            repeated = job.request.rewritten is not None and job.request.rewritten.repeated_tokens
            if not leaves:
                staying.append((job, row))
            elif job.writer.finish_reason and not repeated:
                self._shelf.put(job.plan, Store([row]))
            else:
                row.layers.clear()
        self._hold([job for job, _ in staying], [row for _, row in staying])

    def abandon(self, error: ApiError) -> None:
        for job in self.jobs:
            job.fail(error)
        self._hold([], [])

    def _rows(self) -> list[Row]:
        return [self._batch.cache._store.row(at) for at in range(len(self.jobs))]

    def _hold(self, jobs: list[Job], rows: list[Row]) -> None:
        self.jobs = jobs
        self._batch.hold([])  # So that each old layer is freed as soon as it is copied.
        _fill(self._batch, jobs, rows)

    def _fails_alone(self, at: int) -> bool:
        alone, jobs = self._batch.fork(), self.jobs[at : at + 1]
        try:
            with alone.open():
                _fill(alone, jobs, [self._batch.cache._store.row(at)])
                alone.step(_last_tokens(jobs))
        except Exception:
            return True
        return False


def _fill(batch: SiftedBatch, jobs: list[Job], rows: list[Row]) -> None:
    batch.hold(rows)
    batch.cache._row_policies = [job.plan.policy for job in jobs]
    if jobs:  # A model whose rotation changes reads its one row again, under this.
        batch.cache._policy = jobs[0].plan.policy


def _last_tokens(jobs: list[Job]) -> Tensor:
    return torch.tensor([[job.last_token] for job in jobs])
