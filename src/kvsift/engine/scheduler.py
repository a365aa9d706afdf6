"""The one loop behind the reader, the server and the evaluation: admit, prefill, decode."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.cache.transfer import Tokens, to_device
from kvsift.engine.engine import Engine, Pause
from kvsift.engine.request import Request
from kvsift.engine.sampler import sample
from kvsift.models.running import input_device, running


class _Step(NamedTuple):
    requests: list[Request]
    tokens: Tokens


class Scheduler:
    def __init__(self, engine: Engine[Any]) -> None:
        self.engine = engine
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._latest: _Step | None = None  # Its tokens are the next step's input.
        self._undelivered: _Step | None = None

    def run(self) -> None:
        """Until every request is over."""
        while self.waiting or self.running:
            self.step()

    def step(self) -> None:
        if admitted := self.admit():
            self.prefill(admitted)
        self.decode()

    def admit(self) -> list[Request]:
        admitted, self.waiting = list(self.waiting), deque()
        return admitted

    def prefill(self, requests: list[Request], pause: Pause = None) -> None:
        results = self.engine.prefill([own.job for own in requests if own.job], pause)
        logits = torch.cat([output.logits[:, -1] for _, output in results])
        self.begin(requests, [sequence for sequence, _ in results], logits)

    def begin(self, requests: list[Request], sequences: list[Any], logits: Tensor) -> None:
        """Give each prefilled sequence its first token, from [rows, vocabulary] logits."""
        for request, sequence in zip(requests, sequences, strict=True):
            if request.params.repetition_penalty != 1:
                request.sampler.seen.update(sequence.ids)
        with running(self.engine.model):
            tokens = sample(logits, [own.sampler for own in requests]).tolist()
        self.attach(requests, sequences)
        for request, token in zip(requests, tokens, strict=True):
            self.running.append(request)
            request.put(token)

    def attach(self, requests: list[Request], sequences: list[Any]) -> None:
        context = self.engine.context
        for request, sequence in zip(requests, sequences, strict=True):
            request.sequence, request.usage = sequence, self.engine.usage(sequence)
            request.most_tokens = context.room_after(sequence.length, request.most_tokens)
        steps = max(own.most_tokens for own in requests) - 1
        context.require_one_rotation([sequence.length for sequence in sequences], steps)

    def decode(self) -> int:
        """One step for every running request. Returns how many rows it had.

        On a GPU the host reads a step's tokens only after it has queued the next, so the device
        never stands idle. A row that has stopped meanwhile takes a step too many, which is undone.
        """
        batch = self._next_batch()
        if batch:
            try:
                self._launch(batch)
            except Exception as error:
                # The rows are as they were. If their sum is too much, the newest gives way.
                batch[-1].fail(error)
                batch = []
        previous, self._undelivered = self._undelivered, self._latest if batch else None
        self._deliver(previous)
        if not self.engine.looks_ahead or any(own.sampler.needs_its_last_token for own in batch):
            self._catch_up()
        self._release()
        return len(batch)

    def released(self, request: Request) -> None:
        """A request has left the batch."""
        if request.finish_reason is not None:
            request.sequence.end_at(request.usage.tokens + len(request.tokens) - 1)

    def _next_batch(self) -> list[Request]:
        batch = self._wanting_a_step()
        if self._undelivered is not None and self._undelivered.requests != batch:
            self._catch_up()
            batch = self._wanting_a_step()
        self._release()
        for request in batch:
            try:
                self.engine.make_room(request.sequence)
            except Exception as error:
                request.fail(error)
                return self._next_batch()
        return batch

    def _wanting_a_step(self) -> list[Request]:
        return [
            own
            for own in self.running
            if not own.over and own.sequence.length - own.usage.tokens + 1 < own.most_tokens
        ]

    def _launch(self, batch: list[Request]) -> None:
        if self._latest is not None and self._latest.requests == batch:
            tokens = self._latest.tokens
        else:
            values = [own.tokens[-1] for own in batch]
            tokens = Tokens(to_device(values, input_device(self.engine.model)), values)
        with running(self.engine.model):
            logits = self.engine.decode([own.sequence for own in batch], tokens).logits[:, -1]
            sampled = Tokens(sample(logits, [own.sampler for own in batch]))
        sampled.prefetch()
        self._latest = _Step(batch, sampled)

    def _catch_up(self) -> None:
        step, self._undelivered = self._undelivered, None
        self._deliver(step)

    def _deliver(self, step: _Step | None) -> None:
        if step is not None:
            for request, token in zip(step.requests, step.tokens.tolist(), strict=True):
                if not request.over:
                    request.put(token)

    def _release(self) -> None:
        if leaving := [own for own in self.running if own.over]:
            self.running = [own for own in self.running if own not in leaving]
            self._catch_up()
            self._latest = None
            for request in leaving:
                self.released(request)
