"""A request is one prompt to prefill and answer, as the scheduler sees it."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from kvsift.engine.prompt import PromptSource
from kvsift.engine.sampler import SamplerState
from kvsift.engine.sampling_params import CheckMode, SamplingParams
from kvsift.engine.sequence import Usage
from kvsift.engine.verifier import Check
from kvsift.eviction.policy import Policy
from kvsift.models.capture import Activations
from kvsift.store.store import Store
from kvsift.text.output_stream import OutputStream

if TYPE_CHECKING:
    from kvsift.engine.checkers import Checker

_NO_ANSWER = SamplingParams(max_new_tokens=1)


class Request:
    sequence: Any = None
    """The engine's sequence, once the prompt is prefilled."""
    activations: Activations | None = None
    """The activations that the prompt's `capture` named."""
    usage: Usage
    """The size of the sequence's cache when decoding began."""
    store: Store | None = None
    """If set, the prefill recalls from this store and adds to it. A check needs one."""
    salt: str | None = None
    has_cut_parents = False
    """Whether `parents` may have lost anything. A prompt that continues one skips the store."""
    recalled_tokens = 0
    check: CheckMode | None = None
    """Under `exact`, the request's policy must be a drafting policy."""
    checker: "Checker | None" = None
    """The scheduler sets this while it checks the answer."""
    check_result: Check | None = None

    def __init__(
        self,
        prompt: PromptSource,
        params: SamplingParams = _NO_ANSWER,
        stops: Collection[int] = (),
        stream: OutputStream | None = None,
        *,
        parents: Sequence[Any] = (),
        policy: Policy | None = None,
        start: Any = None,
    ) -> None:
        """Takes `parents`, `policy` and `start` as `Extension` does.

        Requests with the same `prompt` object share a prefill, with the first one's keywords.
        """
        self.prompt, self.params, self.stream, self.stops = prompt, params, stream, stops
        self.parents, self.policy, self.start = list(parents), policy, start
        self.sampler = SamplerState(params, stops)
        self.max_tokens = params.max_new_tokens
        self.answer_tokens = params.max_new_tokens - 1
        """The decode steps to plan for. An answer's last token is never fed to the model."""
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.cancelled = False

    @property
    def is_finished(self) -> bool:
        return self.cancelled or self.finish_reason is not None

    @property
    def planned_tokens(self) -> int:
        """The longest answer that the cache is to have room for. A server may raise it later."""
        return min(self.max_tokens, self.answer_tokens + 1)

    def put(self, token: int) -> None:
        self.tokens.append(token)
        self.sampler.put(token)
        stream, stopped = self.stream, token in self.stops
        if stream is not None and not stopped:
            stream.stop.is_enabled = len(self.tokens) > self.params.min_tokens
            stream.put(token)
            stopped = stream.stop.stopped
        if stopped or self.sampler.is_done:
            self.finish("stop")
        elif len(self.tokens) >= self.max_tokens:
            self.finish("length")

    def finish(self, reason: str) -> None:
        if self.stream is not None:
            self.stream.end()
            reason = "stop" if self.stream.stop.stopped else reason
        self.finish_reason = reason

    def checked(self, result: Check) -> None:
        """Takes the check's result, which comes after the last token."""
        self.check_result = result

    def check_failed(self, error: Exception) -> None:
        self.fail(error)

    def fail(self, error: Exception) -> None:
        """Raises the error, which ends the whole batch. A subclass may fail only this request."""
        raise error
