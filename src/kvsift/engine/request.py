"""One answer to be written, as the scheduler sees it."""

from collections.abc import Collection
from typing import Any

from kvsift.engine.engine import PrefillJob
from kvsift.engine.sampler import SamplerState
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.sequence import Usage
from kvsift.text.output_stream import OutputStream


class Request:
    usage: Usage
    """Once its prompt is prefilled."""
    sequence: Any = None

    def __init__(
        self,
        job: PrefillJob | None,
        params: SamplingParams,
        stops: Collection[int] = (),
        stream: OutputStream | None = None,
    ) -> None:
        """With no job, its sequence is prefilled elsewhere and given to `Scheduler.begin`."""
        self.job, self.params, self.stream, self.stops = job, params, stream, stops
        self.sampler = SamplerState(params, stops)
        self.most_tokens = params.max_new_tokens
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cancelled = False

    @property
    def over(self) -> bool:
        return self.cancelled or self.finish_reason is not None

    def put(self, token: int) -> None:
        self.tokens.append(token)
        self.sampler.put(token)
        stream, stops = self.stream, token in self.stops
        if stream is not None and not stops:
            stream.stop.is_armed = len(self.tokens) > self.params.min_tokens
            stream.put(token)
            stops = stream.stop.stopped
        if stops or self.sampler.is_done:
            self.finish("stop")
        elif len(self.tokens) >= self.most_tokens:
            self.finish("length")

    def finish(self, reason: str) -> None:
        if self.stream is not None:
            self.stream.end()
            reason = "stop" if self.stream.stop.stopped else reason
        self.finish_reason = reason

    def fail(self, error: Exception) -> None:
        """By default, one request's failure ends the whole batch."""
        raise error
