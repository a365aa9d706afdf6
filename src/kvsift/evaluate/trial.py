"""A trial is one setting on one example: its prompt, its request and its prefill's FLOPs."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.prompt import Prompt, early_chunks, replay_size
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.repeaters import BorrowedRepeater, selector_of
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.shared_prefill import SharedPrefill
from kvsift.eviction.policy import Policy
from kvsift.io.texts import common_prefix
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.reader.tools import tool_span, with_room_for_tools, with_tools_kept
from kvsift.repeat.layout import Layout
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores


class RefusedError(KvsiftError):
    """One setting cannot run on an example. The other settings still can."""


@dataclass(eq=False)
class TokenizedExample:
    """An example as one repeater tokenises it, whatever the policy."""

    example: Example
    cuts_before_question: bool
    repeater: Repeater

    @cached_property
    def layout(self) -> Layout:
        return self.repeater.planner.lay_out(self.example.turn(self.repeater.prompts))

    @cached_property
    def tools(self) -> range:
        """The positions of the tools' definitions. As in the server, they are never evicted."""
        if (example := self.example).logged_request is None:
            return range(0)
        prompts = example.prompts(self.repeater.prompts)
        return tool_span(prompts, example.messages, self.layout.plain)

    @cached_property
    def earlier_turn(self) -> Prompt | None:
        """The prompt of the history's last answer, if that is most of this prompt."""
        plain, earlier = self.layout.plain, self.example.earlier_turn(self.repeater.prompts)
        is_most = 2 * len(earlier) > len(plain) and plain[: len(earlier)] == earlier
        return with_tools_kept(Prompt(earlier), plain, self.tools) if is_most else None

    @cached_property
    def document(self) -> Prompt | None:
        layout = self.layout
        ids = self.example.opening(layout.turn, layout.plain) if self.cuts_before_question else []
        return self.repeater.document(ids) if ids else None

    @cached_property
    def question(self) -> int | None:
        """The question's length in tokens, with the start of the answer."""
        example = self.example
        if example.logged_request or not example.question.strip():
            return None
        return self.repeater.prompts.question_tokens(example.question + example.prefix)


class Trial:
    """One setting on one example. It is the `PromptSource` of its request."""

    rewritten: Rewritten | None = None
    _earlier: Scores | None = None  # The selector's scores of a document that was cut first.

    def __init__(self, tokenized: TokenizedExample, setting: Setting) -> None:
        self.tokenized, self.setting = tokenized, setting
        self.example, self.repeater = tokenized.example, tokenized.repeater

    @property
    def layout(self) -> Layout:
        return self.tokenized.layout

    @property
    def opening(self) -> Prompt | None:
        """The document or the earlier turn that is cut before the question is prefilled."""
        # As in a chat, an earlier turn's cut counts only if the store cannot recall the turn.
        earlier = None if self.setting.plan.can_recall else self.tokenized.earlier_turn
        return earlier or self.tokenized.document

    @property
    def can_share_a_prefill(self) -> bool:
        """False with chunk, hold, renumber or cache_bits, and for a repetition after a cut."""
        repeats = self.setting.repeat != "none"
        return not (self.setting.mode.in_use or (repeats and self.opening))

    @cached_property
    def engine(self) -> Engine[Any]:
        return self.repeater.model.engine(self.setting.plan.policy, self.setting.plan.evicts)

    @cached_property
    def policy(self) -> Policy:
        policy, tools = self.setting.plan.policy, self.tokenized.tools
        if not tools:
            return policy
        return with_room_for_tools(policy, tools, len(self.layout.plain), self.engine.token_bytes)

    @property
    def preview(self) -> Prompt | None:
        return None if self.rewritten else self.repeater.preview(self.layout, self._earlier)

    def resolve(self, activations: Activations | None) -> Prompt:
        repeater = self.repeater
        prompts, context = repeater.prompts, repeater.planner.context
        engine = self.engine  # A model that cannot evict ends the run, and not just this trial.
        try:
            if self.rewritten is None:
                self.rewritten = repeater.rewrite(self.layout, activations, self._earlier)
            prompt = dataclasses.replace(self.rewritten.prompt, question=self.tokenized.question)
            prompt = with_tools_kept(prompt, self.layout.plain, self.tokenized.tools)
            context.require_fits(len(prompt.ids) + self.example.longest_answer(prompts) - 1)
            if self.example.choices:  # The last token's logits must come from after the cut.
                prompt = dataclasses.replace(prompt, ids=prompt.ids[:-1])
            schedule = engine.schedule(self.policy, prompt)
            prompt.pinned_after((), schedule)  # This refuses tools that the budget cannot hold.
            if schedule.replays(len(prompt.ids)):
                replay_size(len(prompt.ids), prompts, context.length)
        except torch.OutOfMemoryError:
            raise
        except KvsiftError as error:
            raise RefusedError(str(error)) from error
        return prompt

    def request(self, params: SamplingParams, *stops_and_stream: Any) -> Request:
        request = Request(self, params, *stops_and_stream, policy=self.policy)
        request.answer_tokens = 0 if self.example.choices else params.max_new_tokens
        return request

    def first_request(self, request: Request) -> Request:
        """Returns what is prefilled first: a request for the opening, or else `request` itself."""
        if (opening := self.opening) is None:
            return request
        # The prompt is copied, because requests with the same one would share its cut.
        first = Request(dataclasses.replace(opening), policy=request.policy)
        first.answer_tokens = 0 if opening.is_document else request.answer_tokens
        return first

    def prefill_rest(self, scheduler: Scheduler, first: Request, request: Request) -> Tensor:
        """Prefills what follows the opening that `first` holds. Returns [1, vocabulary] logits."""
        if first.prompt.resolve(None).is_document:
            self._earlier = self.repeater.document_scores(first.sequence.ids, first.activations)
        else:
            self._decode_earlier_answer(scheduler.engine, first.sequence)
        request.parents, first.sequence = [first.sequence], None
        logits = scheduler.prefill([request])
        request.parents = []
        return logits

    def _decode_earlier_answer(self, engine: Engine[Any], sequence: Any) -> None:
        """Leaves the earlier turn's cache as its answer would have, with any late cut made."""
        following, example = self.layout.plain[sequence.length : -1], self.example
        if example.logged_request:  # Only the template knows how the answer's calls were written.
            stops = self.repeater.model.stop_tokens
            written = next((n for n, token in enumerate(following) if token in stops), 0)
        else:
            answer = next(text for role, text in reversed(example.history) if role == "assistant")
            written = common_prefix(following, self.repeater.prompts.encode_within(answer))
        for token in following[:written]:
            engine.feed([sequence], [token])
        engine.cut([sequence], answers_ended=True)
        sequence.can_be_continued = True

    def prefill_flops(self, kept: int) -> int:
        """Returns the FLOPs of the prefill, and of choosing the repetition and the cut."""
        assert self.rewritten is not None
        prompt = dataclasses.replace(self.rewritten.prompt, question=self.tokenized.question)
        repeater, flops, length = self.repeater, self.repeater.model.flops, len(prompt.ids)
        first_cut = self.opening or prompt
        schedule = self.engine.schedule(prompt.policy or self.policy, first_cut)
        total, start = flops.head, 0
        for stop, guide in [*early_chunks(prompt, 0, schedule, kept), (length, [])]:
            past, new = min(start, kept), stop - start
            total += (flops.early_chunk if stop < length else flops.forward)(new + len(guide), past)
            if schedule.replays(len(first_cut.ids)):
                replayed = min(stop, len(first_cut.ids))
                size = replay_size(replayed, repeater.prompts, repeater.planner.context.length)
                for offset in range(0, new, size):
                    total += flops.forward(min(size, new - offset), past + new)
            start = stop
        return total + self._repetition_flops(self.rewritten.repeated_tokens)

    @property
    def gate_flops(self) -> int:
        """The FLOPs of PartRep's gate on the prompt, which `prefill_flops` leaves out."""
        selector = selector_of(self.repeater)
        gate = selector.gate if selector else None
        return gate.network.flops(len(self.layout.head)) if gate else 0

    def _repetition_flops(self, repeated: int) -> int:
        repeater, length = self.repeater, len(self.layout.plain)
        if (selector := selector_of(repeater)) is None:
            return repeater.method.writing_flops(repeater, length, repeated)
        capture, flops, total = selector.capture or CaptureSpec(), repeater.model.flops, 0
        if isinstance(repeater, BorrowedRepeater):
            flops = repeater.picker.model.flops
            total = flops.prefill(length, max(capture.layers, default=None))
        return total + flops.head * length * capture.losses


def prefill(
    scheduler: Scheduler, trials: list[Trial], requests: list[Request], shared: SharedPrefill | None
) -> Tensor:
    """Prefills each trial's request, after its opening if it has one. Returns their logits."""
    firsts = list(map(Trial.first_request, trials, requests))
    logits = (shared or scheduler).prefill(firsts)
    for row, (trial, first, request) in enumerate(zip(trials, firsts, requests, strict=True)):
        if first is not request:
            logits[row] = trial.prefill_rest(scheduler, first, request)[0]
    return logits
