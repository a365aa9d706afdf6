"""One sequence's prefill: in one forward pass or several, in chunks, and with a replay."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.snapshot import Past
from kvsift.cache.spec import token_bytes
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import Pause
from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.evictor import Evictor, finish_all
from kvsift.eviction.marks import tokens_in
from kvsift.eviction.policy import Policy
from kvsift.models.attention_hook import AttentionHandler
from kvsift.models.capture import Activations, CaptureSpec, capture
from kvsift.models.runner import ModelRunner, Output
from kvsift.models.support import Context, require_supported
from kvsift.paged.chunks import ChunkOutputs, early_chunks, focus_guide, with_blanks
from kvsift.paged.prefill_pass import PrefillPass, StopForwardError
from kvsift.paged.replay import replay, replay_size
from kvsift.paged.validate import document_policy, validate_policy
from kvsift.probe.layers import layer_specs
from kvsift.text.prompts import Prompts

_NO_OUTPUT = Output(torch.empty(1, 0, 0))


class PrefillSetup:
    """What all the prefills of one engine have in common. They share the mode of `policy`."""

    def __init__(self, model: Any, policy: Policy, prompts: Prompts | None) -> None:
        require_supported(model.config, type(model))
        self.runner, self.policy, self._prompts = ModelRunner.of(model), policy, prompts
        self.specs = layer_specs(self.runner)
        validate_policy(policy, model.config, self.specs)
        self.token_bytes = token_bytes(self.specs, policy.mode.cache_bits)
        self.model_context = Context.of(model.config)
        self.context = self.model_context.under(policy.mode)

    @property
    def prompts(self) -> Prompts:
        assert self._prompts is not None
        return self._prompts

    @property
    def is_plain(self) -> bool:
        """Whether tokens may be grouped into forward passes in any way, with the same result."""
        # Some models choose one rotation for a whole forward pass.
        one_rotation = self.context.rope_switch or self.context.rope_stretch
        return self.runner.selects_logits and not (one_rotation or self.runner.wiring.why_not_plain)

    def first_stage(self, policy: Policy) -> Policy:
        return policy.first_stage(self.model_context.length)

    def policy_for(self, prompt: Prompt, default: Policy | None = None) -> Policy:
        policy = prompt.policy or default or self.policy
        if not prompt.awaits_questions or self._prompts is None:
            return policy
        tokens, config = len(prompt.ids), self.runner.model.config
        return document_policy(policy, tokens, self._prompts, config, self.token_bytes)


class Prefill:
    """It works within `ModelRunner.prefilling`."""

    def __init__(
        self,
        setup: PrefillSetup,
        policy: Policy | None,
        past_of: Callable[[list[int]], Past | None],
        pause: Pause = None,
    ) -> None:
        """`past_of` gives what some ids continue. It never covers the last of them."""
        self._setup, self._policy, self._past_of, self._pause = setup, policy, past_of, pause
        self._context = setup.context
        self.started: list[int] = []
        """What `start` has prefilled."""
        self._pass: PrefillPass | None = None
        self._output = _NO_OUTPUT

    def start(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        """See `PrefillStart`."""
        prompt, runner = Prompt.document(ids) if last else Prompt(ids), self._setup.runner
        own = self._begin(prompt, self._past_of(ids[: reuse + 1]))
        if last:
            own.end_with(ids)
        own.tally = torch.zeros(len(ids), device=runner.device) if wanted.attention else None

        def run(logits: int) -> Output:
            self._output = self._run(own, ids[own.position :], logits, False)
            return self._output

        seen = capture(runner.model, run, ids, own.position, wanted)
        if own.tally is not None:
            seen.attention, own.tally = own.tally.cpu(), None
        self.started, self._pass = ids, own
        return seen

    def finish(
        self, prompt: Prompt, logits: int = 1, hidden_states: bool = False, call: int | None = None
    ) -> tuple[Evictor, Output]:
        """Prefill what is left, in passes of at most `call` tokens. The evictor has every layer."""
        ids, own, done, setup = prompt.ids, self._pass, len(self.started), self._setup
        self._context.require_fits(len(ids))
        if own is not None and own.evictor is not None and own.evictor.ids == ids:
            return self._evicted(own), self._output
        policy = setup.policy_for(prompt, self._policy)
        if policy.replays(len(ids), setup.token_bytes):
            replay_size(len(ids), setup.prompts, self._context.length)  # Refuses before any work.
        outputs = ChunkOutputs(len(ids), logits)
        continues = done < len(ids) and ids[:done] == self.started
        if prompt.marks.pinned and own is not None and own.first:
            continues = False  # What it continued may have lost them.
        if own is None or not (continues and self._context.can_resume(done, len(ids))):
            own = self._pass = None  # Frees what `start` holds.
            own = self._up_to_the_last_chunk(prompt, outputs, hidden_states)
        self._pin(own, prompt)
        guide = self._last_guide(prompt, policy)
        own.end_with(ids, prompt.forget, guide=len(guide))
        own.wants_output, output = logits > 0, _NO_OUTPUT
        tokens, wanted = ids + guide, logits and logits + len(guide)
        if call is None or guide or self._context.switches(own.position, len(ids)):
            call = len(tokens)
        while (first := own.position) < len(tokens):
            with suppress(StopForwardError):
                output = self._run(own, tokens[first : first + call], wanted, hidden_states)
        return self._evicted(own), outputs.ending_with(output, len(guide))

    def _last_guide(self, prompt: Prompt, policy: Policy) -> list[int]:
        guide, tokens = focus_guide(prompt, policy), len(prompt.ids)
        evicts = policy.tokens(tokens, self._setup.token_bytes) < tokens
        return guide if evicts and self._context.has_room_for_a_guide(tokens, len(guide)) else []

    def evict_again(self, ids: list[int]) -> Evictor:
        """For a past that holds all of `ids`. Their last is prefilled as a guide, for its query."""
        own = self._begin(Prompt(ids), self._past_of(ids))
        own.end_with(ids, guide=1)
        own.wants_output = False
        with suppress(StopForwardError):
            self._forward(own, own, ids[-1:], own.position - own.shift - 1)
        return self._evicted(own)

    def _up_to_the_last_chunk(
        self, prompt: Prompt, outputs: ChunkOutputs, hidden_states: bool
    ) -> PrefillPass:
        ids, policy = prompt.ids, self._setup.policy_for(prompt, self._policy)
        own = self._begin(prompt, self._past_of(ids))
        budget = self._setup.first_stage(policy).tokens(len(ids), self._setup.token_bytes)
        for stop, guide in early_chunks(prompt, own.position, policy, budget):
            if not self._context.can_resume(stop, len(ids)):
                raise KvsiftError(
                    f"This model rotates a prompt of {len(ids):,} tokens differently from its "
                    "start alone, so it cannot be read in chunks."
                )
            start = own.position
            own.end_with(ids[:stop], whole=len(ids), guide=len(guide))
            wanted = outputs.wanted(start, stop)
            logits = wanted + len(guide) if wanted else 1
            own.wants_output = bool(wanted or hidden_states)
            with suppress(StopForwardError):
                output = self._run(own, ids[start:stop] + guide, logits, hidden_states)
                outputs.add(output, start, stop, len(guide))
            own = self._begin(prompt, finish_all([self._evicted(own)])[0].drain())
        return own

    def _evicted(self, own: PrefillPass) -> Evictor:
        assert own.evictor is not None
        own.evictor.state = own.state
        if own.awaits_replay:
            self._replay(own, own.evictor.ids)
            own.evict_after_replay()
        return own.evictor

    def _replay(self, own: PrefillPass, ids: list[int]) -> None:
        replay(own, ids, self._setup.prompts, self._context.length, partial(self._forward, own))

    def _begin(self, prompt: Prompt, past: Past | None) -> PrefillPass:
        if past and self._context.switches(len(past.ids), len(prompt.ids)):
            past = None  # Its keys were rotated for a shorter sequence.
        marked = prompt.marks.pinned
        if past and any(own.start < past.prefilled and own not in past.pinned for own in marked):
            past = None  # They may have been evicted.
        setup = self._setup
        policy = setup.policy_for(prompt, self._policy)
        own = PrefillPass(past, policy, setup.specs, setup.model_context.length)
        self._pin(own, prompt)
        return own

    def _pin(self, own: PrefillPass, prompt: Prompt) -> None:
        if any(span.stop > len(prompt.ids) for span in prompt.marks.pinned):
            raise KvsiftError(f"A mark reaches past the prompt's {len(prompt.ids):,} tokens.")
        own.pinned = tuple(dict.fromkeys(own.pinned + prompt.marks.pinned))
        policy, per_token = self._setup.policy_for(prompt, self._policy), self._setup.token_bytes
        policy.require_room_for(tokens_in(own.pinned), len(prompt.ids), per_token)

    def _run(self, own: PrefillPass, tokens: list[int], logits: int, hidden_states: bool) -> Output:
        first = own.position - own.shift
        if not self._setup.runner.wiring.state_bytes:
            return self._forward(own, own, tokens, first, logits, hidden_states)
        # Every layer must see the text, and none may remember a guide.
        guide, wants_output = own.evictor.guide if own.evictor else 0, own.wants_output
        text, own.wants_output = tokens[: len(tokens) - guide], True
        wanted = logits and max(1, logits - guide) if wants_output else 1
        output = self._forward(own, own, text, first, wanted, hidden_states, remembers=True)
        if not guide:
            return output
        own.wants_output = False
        with suppress(StopForwardError):
            self._forward(own, own, tokens[len(text) :], first + len(text))
        return with_blanks(output, guide)

    def _forward(
        self,
        own: PrefillPass,
        handler: AttentionHandler,
        tokens: list[int],
        first: int,
        logits: int = 1,
        hidden_states: bool = False,
        remembers: bool = False,
    ) -> Output:
        """The recurrent layers go on from `own`, which only `remembers` where they end if told."""
        runner, queries = self._setup.runner, own.queries_wanted if handler is own else 0
        ids, handler = to_device([tokens], runner.device), pausing(handler, self._pause)
        positions = torch.arange(first, first + len(tokens), device=ids.device)[None]
        cache = runner.new_cache([own.state], first)
        output = runner.forward(handler, ids, positions, logits, hidden_states, cache, queries)
        if remembers:
            own.state = cache.state_of(0)
        return output


def pausing(handler: AttentionHandler, pause: Pause) -> AttentionHandler:
    if pause is None:
        return handler

    def handle(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        output = handler(layer, query, key, value, params)
        pause()
        return output

    return handle
