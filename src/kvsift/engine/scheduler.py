"""The loop behind the reader, the server, the evaluation and the harness: admit, extend, decode."""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.cache.transfer import Tokens, to_device
from kvsift.engine.beams import search_beams
from kvsift.engine.checkers import Exact, Report
from kvsift.engine.engine import Engine, Extended, Extension, Pause
from kvsift.engine.jobs import full_cache_for, job_for
from kvsift.engine.request import Request
from kvsift.engine.sampler import sample
from kvsift.engine.verifier import Check


class _Step(NamedTuple):
    requests: list[Request]
    tokens: Tokens


class Scheduler:
    def __init__(self, engine: Engine[Any]) -> None:
        self.engine = engine
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._latest: _Step | None = None  # The sampled tokens that the next step takes as input.
        self._undelivered: _Step | None = None  # A step whose tokens the host has yet to read.

    def run(self, requests: Iterable[Request] = ()) -> None:
        """Adds these requests, and steps until every request has finished."""
        self.waiting += requests
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        if admitted := self.admit():
            self.start(admitted)
        self.decode()

    def admit(self) -> list[Request]:
        admitted, self.waiting = list(self.waiting), deque()
        return admitted

    def start(self, requests: list[Request], pause: Pause = None) -> None:
        self.begin(requests, self.prefill(requests, pause))

    def prefill(self, requests: list[Request], pause: Pause = None) -> Tensor:
        """Gives each request its sequence. Returns the [rows, vocabulary] logits that follow."""
        engine = self.engine
        leaders: dict[int, Request] = {}  # Requests with the same prompt fork their leader.
        jobs: dict[Request, Extension] = {}
        results: dict[Request, Extended] = {}
        for request in requests:
            if leaders.setdefault(id(request.prompt), request) is not request:
                continue
            if (preview := request.prompt.preview) is None:
                jobs[request] = job_for(engine, request, request.prompt.resolve(None))
                continue
            # A partial prompt is held uncut, so each is finished before the next is begun.
            (partial,) = engine.extend([job_for(engine, request, preview)], pause)
            request.start, prompt = partial.sequence, request.prompt.resolve(partial.activations)
            jobs[request] = job_for(engine, request, prompt)
            (result,) = engine.extend([jobs[request]], pause)
            results[request] = result._replace(recalled_tokens=partial.recalled_tokens)
        if batch := {request: job for request, job in jobs.items() if request not in results}:
            results.update(zip(batch, engine.extend([*batch.values()], pause), strict=True))
        full = {r: full_cache_for(engine, r, job, results[r], pause) for r, job in jobs.items()}
        logits = []
        for request in requests:
            result = results[leader := leaders[id(request.prompt)]]
            request.sequence = result.sequence if request is leader else result.sequence.fork()
            request.activations = result.activations
            request.recalled_tokens = result.recalled_tokens
            logits.append(result.output.logits[:, -1])
            if (prefill := full[leader]) is not None:
                kind = Exact if request.check == "exact" else Report
                request.checker = kind(engine, request, prefill)
        return torch.cat(logits)

    def begin(self, requests: list[Request], logits: Tensor) -> None:
        """Gives each prefilled request its first token. A beam search runs to its end here."""
        engine, lengths = self.engine, [request.sequence.length for request in requests]
        for request, length in zip(requests, lengths, strict=True):
            request.usage = engine.usage(request.sequence)
            request.max_tokens = engine.context.fitting_new_tokens(length, request.max_tokens)
            if request.params.repetition_penalty != 1:
                request.sampler.seen_tokens.update(request.sequence.ids)
        steps = max(request.max_tokens for request in requests) - 1
        engine.context.require_one_rotation(lengths, steps)
        with engine.running():
            if requests[0].params.num_beams > 1:
                return search_beams(engine, requests, logits)
            for request in requests:
                if request.checker is not None:
                    request.checker.begin()
            tokens = sample(logits, [request.sampler for request in requests]).tolist()
        for request, token in zip(requests, tokens, strict=True):
            self.running.append(request)
            request.put(token)

    def decode(self) -> int:
        """Takes one step for every running request, and returns the batch size.

        On a GPU the host reads a step's tokens only after it has queued the next, so the device
        never stands idle. A row that has stopped meanwhile takes a step too many, which is undone.
        """
        if batch := self._next_batch():
            try:
                self._launch(batch)
            except Exception as error:
                # The failed step changed no sequence. Fail the newest request, to free memory.
                batch[-1].fail(error)
                batch = []
        self._deliver(queued=self._latest if batch else None)
        needs_tokens = any(r.sampler.needs_last_token or _drafter(r) for r in batch)
        if needs_tokens or not self.engine.overlaps_steps:
            self._deliver()
        self._release()
        return len(batch)

    def released(self, request: Request) -> None:
        """Undoes any extra step of a request that left the batch. A subclass may then cache it."""
        if request.finish_reason is not None and request.sequence is not None:
            length = request.usage.tokens + len(request.tokens) - 1
            request.sequence.truncate(min(length, request.sequence.length))

    def _next_batch(self) -> list[Request]:
        self._run_checks()  # An exact answer's last token needs no draft.
        batch = self._unfinished()
        if self._undelivered is not None and self._undelivered.requests != batch:
            self._deliver()
            batch = self._unfinished()
        self._release()
        try:
            self.engine.cut([request.sequence for request in batch])
        except Exception:
            for request in batch:  # Cut them one by one, so that only the request at fault fails.
                try:
                    self.engine.cut([request.sequence])
                except Exception as error:
                    request.fail(error)
                    return self._next_batch()
        return batch

    def _unfinished(self) -> list[Request]:
        return [
            request
            for request in self.running
            if not request.is_finished
            and request.sequence.length - request.usage.tokens + 1 < request.max_tokens
        ]

    def _launch(self, batch: list[Request]) -> None:
        rows = [(request, _drafter(request)) for request in batch]
        drafters = {row: drafter for row, (_, drafter) in enumerate(rows) if drafter}
        if self._latest is not None and self._latest.requests == batch and not drafters:
            tokens = self._latest.tokens
        else:
            values = [drafter.next_input if drafter else r.tokens[-1] for r, drafter in rows]
            tokens = Tokens(to_device(values, self.engine.devices[0]), values)
        samplers = [(drafter or request).sampler for request, drafter in rows]
        with self.engine.running():
            output = self.engine.decode([request.sequence for request in batch], tokens)
            sampled = Tokens(sample(output.logits[:, -1], samplers))
            for row, drafter in drafters.items():
                drafter.take(sampled.tolist()[row], output.logits[row, -1])
        sampled.prefetch()
        self._latest = _Step(batch, sampled)

    def _deliver(self, queued: _Step | None = None) -> None:
        """Gives the undelivered step's tokens to its requests. `queued` takes that step's place."""
        step, self._undelivered = self._undelivered, queued
        if step is not None:
            for request, token in zip(step.requests, step.tokens.tolist(), strict=True):
                if not request.is_finished and not _drafter(request):
                    request.put(token)

    def _run_checks(self) -> None:
        for request in self.running:
            try:
                while request.checker is not None and request.checker.is_due:
                    request.checker.run()
            except Exception as error:
                request.checker = request.check = None
                request.check_failed(error)

    def _release(self) -> None:
        self._run_checks()
        if leaving := [request for request in self.running if request.is_finished]:
            self.running = [request for request in self.running if request not in leaving]
            self._deliver()
            self._latest = None
            for request in leaving:
                checker, request.checker = request.checker, None
                if request.check is not None and request.finish_reason is not None:
                    request.checked(checker.result() if checker else Check(same=True))
                self.released(request)


def _drafter(request: Request) -> Exact | None:
    return request.checker if isinstance(request.checker, Exact) else None
