"""One row's prompt on its way through the seam, in one call or several."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.sequence import Row
from kvsift.engine.chunks import Outputs, early_chunks
from kvsift.engine.prefill_pass import NothingLeftError, PromptPass
from kvsift.engine.prompt import Prompt
from kvsift.engine.replay import replay, replay_size
from kvsift.errors import KvsiftError
from kvsift.integrations.transformers.cache import Cache
from kvsift.models.capture import Activations, CaptureSpec, capture
from kvsift.models.prompts import Prompts
from kvsift.models.runner import ModelRunner, Visitor
from kvsift.models.support import Context


class Reading:
    def __init__(
        self,
        seam: ModelRunner,
        device: torch.device,
        cache: Cache,
        past_of: Callable[[list[int]], Row | None],
    ) -> None:
        """`past_of` gives the row that some ids go on from. It never covers the last of them."""
        self._seam, self._context, self._device = seam, cache._context, device
        self._cache, self._past_of = cache, past_of
        self._looked_at: list[int] = []
        self._pass: PromptPass | None = None
        self._output: Any = None

    def prefill_start(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        prompt = Prompt.document(ids) if last else Prompt(ids)
        visitor = self._begin(prompt, self._past_of(ids[: reuse + 1]))
        if last:
            visitor.end_with(ids)
        visitor.tally = torch.zeros(len(ids)) if wanted.attention else None

        def run(logits: int) -> Any:
            self._output = self._run(visitor, ids[visitor.position :], logits, False)
            return self._output

        seen = capture(self._cache._model, run, ids, visitor.position, wanted)
        seen.attention, visitor.tally = visitor.tally, None
        self._looked_at, self._pass = ids, visitor
        return seen

    def finish(
        self, prompt: Prompt, logits: int = 1, hidden_states: bool = False, call: int | None = None
    ) -> tuple[Row, Any]:
        """Read what is left, in calls of at most `call` tokens, and cut.

        Returns the row and the model's output.
        """
        ids, visitor, read = prompt.ids, self._pass, len(self._looked_at)
        self._context.require_fits(len(ids))
        if visitor is not None and visitor.row.ids == ids:
            return self._settled(visitor), self._output
        if self._cache._policy_for(prompt).replays(len(ids), self._cache._token_bytes):
            replay_size(len(ids), self._prompts, self._context.length)  # Refuses before any work.
        outputs = Outputs(len(ids), logits)
        goes_on = read < len(ids) and ids[:read] == self._looked_at
        if visitor is None or not (goes_on and self._context.can_resume(read, len(ids))):
            visitor = self._pass = None  # Frees what was looked at.
            visitor = self._up_to_the_last_chunk(prompt, outputs, hidden_states)
        visitor.end_with(ids, prompt.forget)
        if call is None or self._context.switches(visitor.position, len(ids)):
            call = len(ids)
        while (first := visitor.position) < len(ids):
            output = self._run(visitor, ids[first : first + call], logits, hidden_states)
        return self._settled(visitor), outputs.ending_with(output)

    def _up_to_the_last_chunk(
        self, prompt: Prompt, outputs: Outputs, hidden_states: bool
    ) -> PromptPass:
        ids, policy = prompt.ids, self._cache._policy_for(prompt)
        visitor = self._begin(prompt, self._past_of(ids))
        budget = policy.tokens(len(ids), self._cache._token_bytes)
        for stop, guide in early_chunks(prompt, visitor.position, policy, budget):
            if not self._context.can_resume(stop, len(ids)):
                raise KvsiftError(
                    f"This model rotates a prompt of {len(ids):,} tokens differently from its "
                    "start alone, so it cannot be read in chunks."
                )
            start = visitor.position
            visitor.end_with(ids[:stop], whole=len(ids), guide=len(guide))
            wanted = outputs.wanted(start, stop)
            logits = wanted + len(guide) if wanted else 1
            visitor.wants_output = bool(wanted or hidden_states)
            with suppress(NothingLeftError):
                output = self._run(visitor, ids[start:stop] + guide, logits, hidden_states)
                outputs.add(output, start, stop, len(guide))
            visitor = self._begin(prompt, self._settled(visitor))
        return visitor

    def _settled(self, visitor: PromptPass) -> Row:
        if visitor.awaits_replay:
            self._replay(visitor, visitor.row.ids)
            visitor.settle_all()
        return visitor.row

    def _replay(self, visitor: PromptPass, ids: list[int]) -> None:
        replay(visitor, ids, self._prompts, self._context.length, self._through_the_model)

    @property
    def _prompts(self) -> Prompts:
        assert self._cache._prompts is not None
        return self._cache._prompts

    def _begin(self, prompt: Prompt, past: Row | None) -> PromptPass:
        if past and self._context.switches(len(past.ids), len(prompt.ids)):
            past = None  # Its keys were rotated for a shorter sequence.
        cache, context = self._cache, Context.of(self._cache._model.config).length
        return PromptPass(past, cache._policy_for(prompt), cache._shapes, context)

    def _run(self, visitor: PromptPass, tokens: list[int], logits: int, hidden_states: bool) -> Any:
        first = visitor.position - visitor.row.shift
        return self._through_the_model(visitor, tokens, first, logits, hidden_states)

    def _through_the_model(
        self, visitor: Visitor, tokens: list[int], first: int, logits: int = 1, hidden: bool = False
    ) -> Any:
        positions = torch.arange(first, first + len(tokens), device=self._device)[None]
        if self._cache._pause is not None:
            visitor = _pausing(visitor, self._cache._pause)
        return self._seam.run(visitor, positions.new_tensor([tokens]), positions, logits, hidden)


def _pausing(visitor: Visitor, pause: Callable[[], None]) -> Visitor:
    def visit(query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        output = visitor(query, key, value, rule)
        pause()
        return output

    return visit
