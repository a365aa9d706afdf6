"""One choice of one HTTP request: its answer as it is written, or its error."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import ServedRequest
from kvsift.errors import KvsiftError
from kvsift.serve.errors import ApiError, as_api_error
from kvsift.serve.grammar import Grammar
from kvsift.serve.metrics import Metrics
from kvsift.serve.prompts import ServedPrompt
from kvsift.serve.token_scores import Scored, TextScores
from kvsift.text.call_forms import Ending, ToolCall
from kvsift.text.output_stream import ChatStream, OutputStream


@dataclass
class Piece:
    choice: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, later: "Piece") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


Event = Piece | ApiError


class Choice(ServedRequest):
    prompt: ServedPrompt
    stream: OutputStream
    writes = True
    """If not, only its prompt is wanted."""
    ends_at_a_call = False
    text_scores: TextScores | None = None
    """If set, only the tokens that spell the answer's text have their log-probabilities sent."""

    def __init__(
        self,
        index: int,
        prompt: ServedPrompt,
        params: SamplingParams,
        stops: list[int],
        stream: OutputStream,
        grammar: Grammar | None,
        metrics: Metrics,
        tell: Callable[[Event], None],
    ) -> None:
        super().__init__(prompt, params, stops, stream)
        self.index, self.prompt_ids, self.marks = index, prompt.layout.plain, prompt.quotes
        self.sampler.constraint = self._grammar = grammar
        self._metrics, self._tell = metrics, tell
        self._arrived, self._sent = time.perf_counter(), (0, 0, 0)

    @property
    def reads_the_cache(self) -> bool:
        """A token from the cache has no log-probability."""
        return self.prompt.likeliest is None

    @property
    def reusable(self) -> bool:
        """A client's history does not hold the repetition."""
        return self.writes and not self.prompt.repeated_tokens

    def decode(self, ids: list[int]) -> str:
        return self.prompt.repeater.prompts.decode(ids)

    def put(self, token: int) -> None:
        if is_first := not self.tokens:
            self._metrics.prompt_tokens.inc(len(self.prompt_ids))
            self._metrics.reused_tokens.inc(self.reused_tokens)
            self._metrics.first_token_seconds.observe(time.perf_counter() - self._arrived)
        if not self.writes:
            self.tokens.append(token)
            self.finish_reason = "length"
            return self._tell(Piece(self.index, finish_reason="length"))
        if token in self.stops:
            self.stream.ending = Ending.END_OF_TURN
        super().put(token)
        if self._grammar and self._grammar.error:
            self.finish_reason = None
            return self.fail(KvsiftError(f"The schema could not be held to: {self._grammar.error}"))
        if self.ends_at_a_call and self.stream.calls and not self.is_over:
            assert isinstance(self.stream, ChatStream)
            self.stream.take_the_rest(as_a_call=False)  # This drops the opening of a second call.
            self.finish("stop")
        piece = self._unsent()
        if is_first or piece != Piece(self.index):
            self._tell(piece)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._tell(as_api_error(error))

    def _unsent(self) -> Piece:
        stream, (text, reasoning, calls), reason = self.stream, self._sent, self.finish_reason
        self._sent = len(stream.text), len(stream.reasoning), len(stream.calls)
        scored: list[Scored] = []
        if (latest := self.sampler.logprobs) is not None:
            scores = self.text_scores
            scored = scores.put(latest, is_last=reason is not None) if scores else [Scored(latest)]
        return Piece(
            self.index,
            stream.text[text:],
            stream.reasoning[reasoning:],
            stream.calls[calls : 1 if self.ends_at_a_call else None],
            scored,
            "tool_calls" if reason == "stop" and stream.calls else reason,
        )
