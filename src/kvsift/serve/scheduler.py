"""The thread that runs the model. It reads a prompt at a time, and decodes between its layers."""

import threading
import time
from collections import deque
from functools import partial

from kvsift.engine.batch import SiftedBatch
from kvsift.engine.prefix_cache import PrefixCache
from kvsift.engine.prompt import Prompt
from kvsift.models.running import running
from kvsift.serve.decoding import Decoding, as_api_error
from kvsift.serve.intake import SHORTEST_DOCUMENT, Intake, bytes_to_answer
from kvsift.serve.job import Job
from kvsift.serve.metrics import Metrics
from kvsift.serve.protocol import ApiError
from kvsift.serve.settings import Limits

_SHORTEST_SPELL = 0.02  # Seconds of reading between two decode steps.


class _CancelledError(Exception):
    """Ends a reading that nobody waits for."""


class Scheduler:
    def __init__(self, intake: Intake, limits: Limits, metrics: Metrics) -> None:
        self._intake, self._limits, self._metrics = intake, limits, metrics
        self._batch, self._shelf = SiftedBatch(intake.new_cache()), PrefixCache()
        self._decoding = Decoding(self._batch, self._shelf)
        context = self._batch.context
        # transformers chooses such a model's rotation by the longest row of a batch.
        self._most_rows = 1 if context.rope_switch or context.rope_stretch else limits.batch
        self._waiting: deque[Job] = deque()
        self._reading: Job | None = None
        self._changed = threading.Condition()
        self._stopping = False
        self._step_took = self._stepped_at = self._seconds_decoding = 0.0
        self._thread = threading.Thread(target=self._run, name="kvsift scheduler", daemon=True)
        metrics.watch(
            queued_requests=lambda: len(self._waiting),
            running_requests=lambda: len(self._decoding.jobs) + (self._reading is not None),
            cache_bytes=lambda: self._decoding.kv_bytes + self._shelf.kv_bytes,
            cache_reserved_bytes=lambda: self._reserved,
            cache_idle_bytes=lambda: self._shelf.kv_bytes,
            cache_limit_bytes=lambda: limits.cache_bytes,
        )

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def require_room(self, jobs: int = 1) -> None:
        if jobs > self._limits.queue:
            raise ApiError(400, f"This server queues at most {self._limits.queue} choices.")
        if len(self._waiting) + jobs > self._limits.queue:
            raise ApiError(429, "The server's queue is full. Try again later.", "queue_full")

    def submit(self, jobs: list[Job]) -> None:
        with self._changed:
            self.require_room(len(jobs))
            self._waiting += jobs
            self._changed.notify()

    def cancel(self, jobs: list[Job]) -> None:
        with self._changed:
            for job in jobs:
                job.cancelled = True
            self._waiting = deque(job for job in self._waiting if not job.cancelled)

    @property
    def _reserved(self) -> int:
        return sum(job.reserved_bytes for job in {*self._decoding.jobs, self._reading} if job)

    def _run(self) -> None:
        with self._batch.open():
            while self._wait_for_work():
                self._admit()
                if self._reading is not None:
                    self._read(self._reading)
                self._step()

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._waiting or self._decoding.jobs)
            return not self._stopping

    def _admit(self) -> None:
        """In order of arrival, so that small requests cannot starve a large one."""
        with self._changed:
            if not self._waiting or len(self._decoding.jobs) >= self._most_rows:
                return
            if self._reserved + self._waiting[0].reserved_bytes <= self._limits.cache_bytes:
                self._reading = self._waiting.popleft()

    def _read(self, job: Job) -> None:
        started, decoding_before = time.perf_counter(), self._seconds_decoding
        self._stepped_at = started
        try:
            batch = self._first_token(job)
        except _CancelledError:
            pass
        except Exception as error:
            job.fail(as_api_error(error))
        else:
            try:
                with running(batch.model):
                    self._decoding.join(job, batch.cache._store.row(0))
            except Exception as error:
                self._decoding.abandon(as_api_error(error))
        self._reading = None
        decoding = self._seconds_decoding - decoding_before
        self._metrics.reading_seconds.inc(max(0, time.perf_counter() - started - decoding))

    def _first_token(self, job: Job) -> SiftedBatch:
        batch, ids = SiftedBatch(self._intake.new_cache(job.plan.policy)), job.request.layout.plain
        cache, metrics = batch.cache, self._metrics
        find = partial(self._shelf.find, job.plan, ids[:-1], documents=bool(job.document))
        find()  # What it could use is then the last to go.
        self._shelf.shrink_to(self._limits.cache_bytes - self._reserved)
        cache._store, job.reused_tokens = find()
        cache._pause = lambda: self._pause(job)
        with batch.open():
            if len(job.document) - job.reused_tokens >= SHORTEST_DOCUMENT:
                batch.read([lambda _: Prompt.document(job.document)])
                self._shelf.put(job.plan, cache._store, is_document=True)
                job.reserved_bytes -= cache._store.kv_bytes
            logits = batch.read([job.request])
        (held,) = batch.held()
        job.kept_tokens, job.cache_bytes = held.kept_tokens, held.cache_bytes
        if batch.context.length is not None:
            job.most_tokens = max(1, min(job.most_tokens, batch.context.length - len(held.ids) + 1))
        job.reserved_bytes = bytes_to_answer(
            job.plan.policy, held.kept_tokens, job.most_tokens, cache._token_bytes
        )
        metrics.prompt_tokens.inc(len(ids))
        metrics.reused_tokens.inc(job.reused_tokens)
        metrics.first_token_seconds.observe(time.perf_counter() - job.arrived)
        job.put(int(job.writer.choose(logits)))
        return batch

    def _pause(self, job: Job) -> None:
        """After each layer of a reading. Decoding gets up to half the time."""
        if job.cancelled or self._stopping:
            raise _CancelledError
        spell = time.perf_counter() - self._stepped_at
        if self._decoding.jobs and spell >= max(self._step_took, _SHORTEST_SPELL):
            with self._batch.engine.set_aside():
                self._step()

    def _step(self) -> None:
        decoding, started = self._decoding, time.perf_counter()
        try:
            with running(self._batch.model):
                decoding.release()
                if not decoding.jobs:
                    return
                self._metrics.decoded_tokens.inc(decoding.step())
                decoding.release()
        except Exception as error:  # The batch's storage is half built.
            decoding.abandon(as_api_error(error))
        self._stepped_at = time.perf_counter()
        self._step_took = self._stepped_at - started
        self._seconds_decoding += self._step_took
        self._metrics.decode_steps.inc()
        self._metrics.decode_seconds.inc(self._step_took)
