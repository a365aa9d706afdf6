"""A choice is one answer to an HTTP request, and is the request that the scheduler runs."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.serving import ServedRequest
from kvsift.engine.verifier import Check
from kvsift.errors import KvsiftError
from kvsift.protocol.errors import ApiError, as_api_error
from kvsift.serve.grammar import Grammar
from kvsift.serve.logprobs import TextLogprobs, TokenLogprobs
from kvsift.serve.metrics import Metrics
from kvsift.serve.prompts import ServedPrompt
from kvsift.text.call_forms import Ending, ToolCall
from kvsift.text.output_stream import ChatStream, OutputStream

_CALL_ID_LETTERS = 9  # Mistral's templates take no other length.


@dataclass
class ChoiceDelta:
    """The output that a choice has added since its last delta."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: str | None = None
    check: Check | None = None

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.logprobs += later.logprobs
        self.finish_reason, self.check = later.finish_reason, later.check


Event = ChoiceDelta | ApiError
Send = Callable[[Event], None]


@dataclass(eq=False, repr=False)
class Choice(ServedRequest):
    index: int
    prompt: ServedPrompt
    params: SamplingParams
    stops: list[int]
    stream: OutputStream
    grammar: Grammar | None
    metrics: Metrics
    send: Send
    generates = True
    """False for `max_tokens: 0`, which only prefills the prompt."""
    stops_after_one_call = False
    shows_check = True
    """False if the check is only for the metrics. The client then does not wait for it."""
    text_logprobs: TextLogprobs | None = None
    """If set, only the tokens that spell the answer's text have their log-probabilities sent."""
    reasoning_tokens = 0

    def __post_init__(self) -> None:
        super().__init__(self.prompt, self.params, self.stops, self.stream)
        self.prompt_ids = self.prompt.layout.plain
        self.may_reuse_prefix = self.prompt.num_logprobs is None  # Cached tokens have no logprobs.
        self._arrived, self._sent = time.perf_counter(), (0, 0, 0)

    @property
    def written_tokens(self) -> int:
        return len(self.tokens) if self.generates else 0

    def detokenize(self, ids: list[int]) -> str:
        return self.prompt.repeater.prompts.decode(ids)

    def put(self, token: int) -> None:
        if is_first := not self.tokens:
            # The client's next turn will lack any repetition, so it could not reuse this cache.
            self.reusable &= self.generates and not self.prompt.repeated_tokens
            self.metrics.prompt_tokens.inc(len(self.prompt_ids))
            self.metrics.reused_tokens.inc(self.cached_tokens)
            self.metrics.first_token_seconds.observe(time.perf_counter() - self._arrived)
        if not self.generates:
            self.tokens.append(token)
            self.finish_reason = "length"
            return self._send(ChoiceDelta(self.index, finish_reason="length"))
        if token in self.stops:
            self.stream.ending = Ending.END_OF_TURN
        was_reasoning = self.stream.is_reasoning
        super().put(token)
        self.reasoning_tokens += was_reasoning or self.stream.is_reasoning
        if self.grammar and self.grammar.error:
            self.finish_reason = None
            return self.fail(KvsiftError(f"The schema cannot be enforced: {self.grammar.error}"))
        if self.stops_after_one_call and self.stream.calls and not self.is_finished:
            assert isinstance(self.stream, ChatStream)
            self.stream.stop_parsing(as_a_call=False)  # This drops the opening of a second call.
            self.finish("stop")
        delta = self._next_delta()
        if is_first or delta != ChoiceDelta(self.index):
            self._send(delta)

    def checked(self, result: Check) -> None:
        if self.check == "report":
            self.metrics.checked_answers.inc()
            self.metrics.differing_answers.inc(not result.same)
        if self.shows_check:
            self._last_delta.check = result
            self.send(self._last_delta)

    def check_failed(self, error: Exception) -> None:
        if self.shows_check:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self.send(as_api_error(error))

    def _send(self, delta: ChoiceDelta) -> None:
        if delta.finish_reason is not None and self.check is not None and self.shows_check:
            self._last_delta = delta  # It waits for the check's result.
        else:
            self.send(delta)

    def _next_delta(self) -> ChoiceDelta:
        stream, (text, reasoning, calls), reason = self.stream, self._sent, self.finish_reason
        self._sent = len(stream.text), len(stream.reasoning), len(stream.calls)
        logprobs: list[TokenLogprobs] = []
        if (latest := self.sampler.logprobs) is not None:
            logprobs = [TokenLogprobs(latest)]
            if self.text_logprobs:
                logprobs = self.text_logprobs.put(latest, is_last=reason is not None)
        return ChoiceDelta(
            self.index,
            stream.text[text:],
            stream.reasoning[reasoning:],
            stream.calls[calls : 1 if self.stops_after_one_call else None],
            logprobs,
            "tool_calls" if reason == "stop" and stream.calls else reason,
        )


def cache_figures(choices: list[Choice]) -> dict[str, int]:
    """Returns what the choices' prompts reused, repeated and kept, for a reply's `usage`."""
    return {
        "cached_tokens": sum(choice.cached_tokens for choice in choices),
        "repeated_tokens": sum(choice.prompt.repeated_tokens for choice in choices),
        "kept_tokens": sum(choice.usage.kept_tokens for choice in choices),
        "cache_bytes": sum(choice.usage.cache_bytes for choice in choices),
        "held_bytes": sum(choice.usage.held_bytes for choice in choices),
        "state_bytes": sum(choice.usage.state_bytes for choice in choices),
    }


def new_call_id() -> str:
    return uuid.uuid4().hex[:_CALL_ID_LETTERS]
