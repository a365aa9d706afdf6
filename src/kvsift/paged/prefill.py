"""Runs one sequence's prefill: in one forward pass or several, in chunks, and with a replay.

A guide is a copy of the question that is prefilled after a chunk or a prompt, so that its queries
score the tokens before it. Its keys are then dropped.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.engine.engine import Extension, Pause
from kvsift.engine.prompt import early_chunks, focus_guide, replay_size
from kvsift.engine.recall import most_recalled, state_stops
from kvsift.engine.replay import replays
from kvsift.engine.sequence import longest_parent
from kvsift.errors import KvsiftError
from kvsift.eviction.evictor import Evictor, finish_all
from kvsift.eviction.query_stats import Observer
from kvsift.eviction.schedule import CutSchedule
from kvsift.models.attention_hook import AttentionHandler
from kvsift.models.capture import Activations, capture
from kvsift.models.pass_through import state_on_devices
from kvsift.models.runner import ModelRunner, Output
from kvsift.models.support import Context
from kvsift.paged.prefill_pass import PartialSequence, PrefillPass, StopForwardError
from kvsift.paged.replay import ReplayPass
from kvsift.paged.stored import StoredPass, recalled
from kvsift.store.segments import SEGMENT_TOKENS
from kvsift.store.uncut import UncutKV
from kvsift.text.prompts import Prompts

_LONG_RECALL = 4 * SEGMENT_TOKENS


@dataclass(frozen=True)
class PrefillSetup:
    """What all the prefills of one engine have in common."""

    runner: ModelRunner
    specs: list[LayerSpec]
    context: Context
    prompts: Prompts | None
    """Only a policy that replays the text needs these."""

    @property
    def is_plain(self) -> bool:
        """Whether tokens may be grouped into forward passes in any way, with the same result."""
        runner = self.runner
        # Some models choose one rotation for a whole forward pass.
        one_rotation = self.context.has_varying_rope
        return runner.selects_logits and not (one_rotation or runner.wiring.why_not_plain)


@dataclass
class Prefill:
    """One job's forward passes. Its methods must be called within `ModelRunner.prefilling`."""

    setup: PrefillSetup
    job: Extension
    schedule: CutSchedule
    pause: Pause = None
    past: Snapshot | None = None  # If set, the prefill continues this and not a parent.
    kept: int | None = None  # If set, the last cut keeps this many, whatever the schedule says.
    uncut: UncutKV | None = None  # If set, the prefill recalls from the store and adds to it.
    store_pass: int | None = None  # If set, it goes through the store in passes of this length.

    def __post_init__(self) -> None:
        self._prompt, self._context, kept = self.job.prompt, self.setup.context, self.kept
        length, is_answered = len(self._prompt.ids), self.job.answer_tokens > 0
        self._kept = self.schedule.kept(length, wide=is_answered) if kept is None else kept
        self._is_wide = is_answered and self.schedule.cuts_late(length)
        self.output = Output(torch.empty(1, 0, 0))
        self.activations: Activations | None = None
        self.recalled_tokens = 0

    @property
    def trims_heap(self) -> bool:
        """Whether it recalls so much that holes in the heap would be a large part of its peak."""
        return self.recalled_tokens > _LONG_RECALL and self.setup.runner.device.type == "cpu"

    def run(self) -> Evictor:
        """Prefills the prompt. Returns the evictor of its last cut, which has seen every layer."""
        ids, job, context = self._prompt.ids, self.job, self._context
        context.require_fits(len(ids))
        if self.schedule.replays(len(ids)):
            assert self.setup.prompts is not None
            replay_size(len(ids), self.setup.prompts, context.length)  # Refuses before any work.
        outputs: list[Output] = []
        state = self._resumed() or self._run_early_chunks(outputs)
        state.uncut, state.uncut_tokens = self.uncut, len(ids)
        guide = focus_guide(self._prompt, self.schedule.policy) if self._kept < len(ids) else []
        if not context.has_room_for_a_guide(len(ids), len(guide)):
            guide = []
        state.end_with(self.evictor(state, len(guide)))
        is_one_pass = guide or context.crosses_rope_switch(state.position, len(ids))
        self._run_rest(state, guide, None if is_one_pass else job.pass_tokens)
        self.output = _joined([*outputs, _without_guide(self.output, len(guide))])
        return self._finish_evicting(state)

    def run_partial(self) -> PartialSequence:
        """Prefills the prompt and keeps every layer whole, with its query statistics."""
        ids, start = self._prompt.ids, self.job.start
        self._context.require_fits(len(ids))
        state = self._resumed() or self._begin(self._longest_past())
        self._run_rest(state, [], None)
        if start and start.origin and ids[: start.length] == start.ids:
            start.origin.become_a_view_of(state, len(ids))
        return PartialSequence(ids, state, self.output)

    def cut_again(self) -> Evictor:
        """Cuts `past`, which holds the whole prompt. The last token runs again, as a guide."""
        state = self._begin(self.past)
        state.end_with(self.evictor(state, guide=1))
        state.wants_output = False
        with suppress(StopForwardError):
            self._forward(state, self._prompt.ids[-1:], state.position - state.shift - 1)
        return self._finish_evicting(state)

    @staticmethod
    def cut_forks(prefills: "list[Prefill]") -> list[Evictor]:
        """Cuts forks of one partial sequence that holds their whole prompt, with one replay."""
        start = prefills[0].job.start
        state = start.take_state()
        if any(prefill.schedule.replays(start.length) for prefill in prefills):
            prefills[0].replay(state, start.ids)
        evictors, pinned = [], state.pinned
        for prefill in prefills:
            prefill.output = start.output
            state.pinned = prefill.job.prompt.pinned_after(pinned, prefill.schedule)
            evictors.append(prefill.evictor(state))
        state.evict_with(evictors)
        return evictors

    def evictor(self, state: PrefillPass, guide: int = 0) -> Evictor:
        """Returns the evictor of the prompt's last cut."""
        ids, specs, forget = self._prompt.ids, self.setup.specs, self._prompt.forget
        row, past = state.snapshot(ids), state.past
        turn = len(ids) - len(past.ids) if past.prefilled else 0
        row.is_wide = self._is_wide
        return Evictor(
            self.schedule, specs, [row], [self._kept], turn_tokens=turn, guide=guide, forget=forget
        )

    def replay(self, state: PrefillPass, ids: list[int]) -> None:
        assert self.setup.prompts is not None
        scored = state.past.prefilled if state.past.replayed else 0
        for replay in replays(ids, scored, self.setup.prompts, self._context.length):
            handler = ReplayPass(state, replay)
            self._forward(state, replay.tokens, len(ids) - state.shift, replay=handler)

    def _resumed(self) -> PrefillPass | None:
        """Returns the state of the job's partial prompt, if this prompt can continue it."""
        if (start := self.job.start) is None:
            return None
        ids, state = self._prompt.ids, start.take_state()
        is_prefix = start.length < len(ids) and ids[: start.length] == start.ids
        may_lack_marks = self._prompt.marks.pinned and state.past.prefilled
        if may_lack_marks or not (is_prefix and self._context.can_resume(start.length, len(ids))):
            return None
        self._pin(state)
        return state

    def _longest_past(self) -> Snapshot | None:
        prompt = self._prompt
        if self.past is not None:
            return self.past
        ids = prompt.ids[: prompt.max_cached_tokens + 1] if prompt.capture else prompt.ids
        parent, shared = longest_parent(self.job.parents, ids)
        stored = self.stored_past(shared)
        return stored or (None if parent is None else parent.past(shared))

    def stored_past(self, shared: int) -> Snapshot | None:
        """Returns the prompt's start from the store, unless a parent's `shared` tokens are more.

        It first adds to the store any tokens that cannot be in the last forward pass.
        """
        uncut, ids, runner = self.uncut, self._prompt.ids, self.setup.runner
        if uncut is None:
            return None
        most, has_state = most_recalled(self.job, self.schedule.policy), runner.wiring.state_bytes
        start, state = uncut.recall(most, bool(has_state))
        if shared and shared >= start:
            return None
        self.recalled_tokens, state = start, state_on_devices(state, runner.model)
        saves = state_stops(uncut, self.job, self.schedule, start) if has_state else []
        step = self.store_pass
        stops = {*saves, *(range(start + step, most, step) if step else ())}
        size = len(ids) // SEGMENT_TOKENS * uncut.layout.nbytes
        if stops and (uncut.holds_all or uncut.store.can_hold(size)):
            for stop in sorted(stop for stop in stops if self._context.can_resume(stop, len(ids))):
                uncut.holds_all = True
                handler = StoredPass(
                    uncut, self.setup.specs, start, partial(uncut.record, stop=stop)
                )
                _, state = runner.continue_row(
                    pausing(handler, self.pause), ids[start:stop], start, state
                )
                if (start := stop) in saves:
                    uncut.save_state(stop, state)
        return recalled(uncut, self.setup.specs, ids[:start], state) if start else None

    def _run_early_chunks(self, outputs: list[Output]) -> PrefillPass:
        """Prefills and cuts all but the last chunk, adding to `outputs`. Returns the next state."""
        ids, schedule, hidden_states = self._prompt.ids, self.schedule, self.job.hidden_states
        state, kept = self._begin(self._longest_past()), schedule.kept(len(ids), wide=True)
        for stop, guide in early_chunks(self._prompt, state.position, schedule, kept):
            if not self._context.can_resume(stop, len(ids)):
                raise KvsiftError(
                    f"This model rotates a prompt of {len(ids):,} tokens differently from its "
                    "start alone, so it cannot be read in chunks."
                )
            start, rows = state.position, [state.snapshot(ids[:stop])]
            state.end_with(Evictor(schedule, self.setup.specs, rows, [kept], guide=len(guide)))
            logits = max(0, stop - max(start, len(ids) - self.job.logits))
            state.wants_output = is_wanted = bool(logits or hidden_states)
            with suppress(StopForwardError):
                tokens = ids[start:stop] + guide
                output = self._run(state, tokens, logits + len(guide) if logits else 1)
                if is_wanted:
                    output = _without_guide(output, len(guide))
                    last = output.logits[:, output.logits.shape[1] - logits :]
                    outputs.append(output._replace(logits=last.clone()))
            state = self._begin(finish_all([self._finish_evicting(state)])[0])
        return state

    def _run_rest(self, state: PrefillPass, guide: list[int], pass_tokens: int | None) -> None:
        tokens, logits, spec = self._prompt.ids + guide, self.job.logits, self._prompt.capture
        state.wants_output = logits > 0

        def run(logits: int) -> Output:
            while (first := state.position) < len(tokens):
                with suppress(StopForwardError):
                    self.output = self._run(state, tokens[first:][:pass_tokens], logits)
            return self.output

        if spec is None:
            run(logits and logits + len(guide))
            return
        runner = self.setup.runner
        state.tally = torch.zeros(len(tokens), device=runner.device) if spec.attention else None
        self.activations = capture(runner.model, run, tokens, state.position, spec)
        if state.tally is not None:
            self.activations.attention, state.tally = state.tally.cpu(), None

    def _finish_evicting(self, state: PrefillPass) -> Evictor:
        evictor = state.evictor
        assert evictor is not None
        evictor.rows[0].state = state.recurrent
        if state.awaits_replay:
            self.replay(state, evictor.rows[0].ids)
            state.evict_with([evictor])
        return evictor

    def _begin(self, past: Snapshot | None) -> PrefillPass:
        prompt = self._prompt
        if (
            past
            and past.prefilled
            and self._context.crosses_rope_switch(len(past.ids), len(prompt.ids))
        ):
            past = None  # Its keys were rotated for a shorter sequence.
        if past and prompt.may_lack_marks(past.prefilled, past.pinned):
            past = None
        scorer = self.schedule.policy.scorer
        scorers = prompt.observers or ([] if scorer is None else [scorer])
        state = PrefillPass(past, Observer.of(scorers), self.setup.specs)
        state.trims_heap = self.trims_heap
        self._pin(state)
        return state

    def _pin(self, state: PrefillPass) -> None:
        state.pinned = self._prompt.pinned_after(state.pinned, self.schedule)

    def _run(self, state: PrefillPass, tokens: list[int], logits: int) -> Output:
        first = state.position - state.shift
        if not self.setup.runner.wiring.state_bytes:
            return self._forward(state, tokens, first, logits)
        # Every recurrent layer must see the text, and none may remember a guide.
        guide, wants_output = state.evictor.guide if state.evictor else 0, state.wants_output
        text, state.wants_output = tokens[: len(tokens) - guide], True
        text_logits = logits and max(1, logits - guide) if wants_output else 1
        output = self._forward(state, text, first, text_logits)
        if not guide:
            return output
        state.wants_output = False
        with suppress(StopForwardError):
            self._forward(state, tokens[len(text) :], first + len(text))
        # Zeros stand for the guide, as if it had been in the same forward pass.
        padded = partial(torch.nn.functional.pad, pad=(0, 0, 0, guide))
        states = output.hidden_states
        return Output(padded(output.logits), states and tuple(map(padded, states)))

    def _forward(
        self,
        state: PrefillPass,
        tokens: list[int],
        first: int,
        logits: int = 1,
        replay: AttentionHandler | None = None,
    ) -> Output:
        """Runs `tokens` from position id `first` on. Recurrent layers start from `state`.

        They also update `state`, unless the pass is a replay or ends in `StopForwardError`.
        """
        handler, queries = (
            pausing(replay or state, self.pause),
            0 if replay else state.queries_wanted,
        )
        hidden_states = self.job.hidden_states and not replay
        output, recurrent = self.setup.runner.continue_row(
            handler, tokens, first, state.recurrent, logits, queries, hidden_states
        )
        if not replay:
            state.recurrent = recurrent
        return output


def _without_guide(output: Output, guide: int) -> Output:
    (logits, states), text = output, slice(-guide or None)
    return Output(logits[:, text], states and tuple(state[:, text] for state in states))


def _joined(chunks: list[Output]) -> Output:
    """Joins the chunks' outputs into what one forward pass of the whole prompt would give."""
    if len(chunks) == 1:
        return chunks[0]
    layers = zip(*(chunk.hidden_states or () for chunk in chunks), strict=True)
    states = tuple(torch.cat(layer, dim=1) for layer in layers)
    return Output(torch.cat([chunk.logits for chunk in chunks], dim=1), states or None)


def pausing(handler: AttentionHandler, pause: Pause) -> AttentionHandler:
    """Returns a handler that also calls `pause` after each layer."""
    if pause is None:
        return handler

    def handle(*inputs: Any, **named: Any) -> Tensor:
        output = handler(*inputs, **named)
        pause()
        return output

    return handle
