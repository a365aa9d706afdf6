"""One choice of one HTTP request: its text as it is written, or its error."""

import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.engine import PrefillJob
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import ServedRequest
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.reader.answering import TurnBuilder
from kvsift.reader.plan import Plan
from kvsift.serve.metrics import Metrics
from kvsift.serve.protocol import ApiError
from kvsift.serve.stop_text import StopText


class Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


Event = Piece | ApiError


class Choice(ServedRequest):
    stream: Detokenizer

    def __init__(
        self,
        *,
        index: int,
        turn: TurnBuilder,
        plan: Plan,
        policy: Policy,
        reuse: str,
        params: SamplingParams,
        stop_tokens: list[int],
        stop_texts: list[str],
        tokenizer: Any,
        document: list[int],
        reserved_bytes: int,
        metrics: Metrics,
        tell: Callable[[Event], None],
    ) -> None:
        job = PrefillJob(turn, policy=policy, answer_tokens=params.max_new_tokens - 1)
        super().__init__(job, params, stop_tokens, Detokenizer(tokenizer, None))
        self.index, self.turn, self.prompt_ids, self.settings = index, turn, turn.layout.plain, plan
        self.document, self.reserved_bytes = document, reserved_bytes
        self.reuse = reuse
        self._stop, self._metrics, self._tell = StopText(stop_texts), metrics, tell
        self._arrived, self._sent = time.perf_counter(), 0

    @property
    def reusable(self) -> bool:
        """A client's history does not hold the repetition."""
        return not self.turn.repeated_tokens

    def put(self, token: int) -> None:
        super().put(token)
        text = self.stream.end() if self.finish_reason else self.stream.text
        piece = self._stop.put(text[self._sent :], last=self.finish_reason is not None)
        self._sent = len(text)
        if self._stop.stopped:
            self.finish_reason = "stop"
        if is_first := len(self.tokens) == 1:
            self._metrics.prompt_tokens.inc(len(self.prompt_ids))
            self._metrics.reused_tokens.inc(self.reused_tokens)
            self._metrics.first_token_seconds.observe(time.perf_counter() - self._arrived)
        if piece or self.finish_reason or is_first:
            self._tell(Piece(self.index, piece, self.finish_reason))

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._tell(as_api_error(error))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, torch.OutOfMemoryError):
        return ApiError(503, "The server ran out of memory on this request.", "out_of_memory")
    if isinstance(error, KvsiftError):
        return ApiError(400, str(error))
    logging.getLogger("kvsift").error("A request failed.", exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
