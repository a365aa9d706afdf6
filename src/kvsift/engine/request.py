"""One answer to be written, as the scheduler sees it."""

from collections.abc import Collection
from typing import Any

from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.engine import PrefillJob
from kvsift.engine.sampler import SamplerState
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.sequence import Usage


class Request:
    usage: Usage
    """Once its prompt is prefilled."""
    sequence: Any = None

    def __init__(
        self,
        job: PrefillJob | None,
        params: SamplingParams,
        stops: Collection[int] = (),
        stream: Detokenizer | None = None,
    ) -> None:
        """With no job, its sequence is prefilled elsewhere and given to `Scheduler.begin`."""
        self.job, self.params, self.stream, self.stops = job, params, stream, stops
        self.sampler = SamplerState(params)
        self.most_tokens = params.max_new_tokens
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cancelled = False

    @property
    def over(self) -> bool:
        return self.cancelled or self.finish_reason is not None

    def put(self, token: int) -> None:
        self.tokens.append(token)
        self.sampler.counts[token] += 1
        if token in self.stops:
            self.finish_reason = "stop"
            return
        if len(self.tokens) >= self.most_tokens:
            self.finish_reason = "length"
        if self.stream is not None:
            self.stream.put(token)

    def fail(self, error: Exception) -> None:
        """By default, one request's failure ends the whole batch."""
        raise error
