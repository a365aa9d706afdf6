"""A trial is one setting on one example. Trials are prefilled alone, or from one shared prefill."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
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
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.repeat.layout import Layout
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores


class RefusedError(KvsiftError):
    """This setting cannot run on this example, though others can."""


@dataclass(eq=False)
class TokenizedExample:
    """An example as one repeater tokenises it, whatever the policy."""

    example: Example
    repeater: Repeater
    cuts_before_question: bool

    @cached_property
    def layout(self) -> Layout:
        return self.repeater.planner.lay_out(self.example.turn(self.repeater.prompts))

    @cached_property
    def opening(self) -> Prompt | None:
        """The document or the earlier turn that is cut before the question is prefilled."""
        plain, earlier = self.layout.plain, self.example.earlier_turn(self.repeater.prompts)
        # The last turn would have been cut only if it is most of this prompt.
        if 2 * len(earlier) > len(plain) and plain[: len(earlier)] == earlier:
            return Prompt(earlier)
        ids = self.example.opening(self.layout.turn, plain) if self.cuts_before_question else []
        return self.repeater.document(ids) if ids else None

    @cached_property
    def question(self) -> int | None:
        """The question's length in tokens, with the start of the answer."""
        example = self.example
        if not example.question.strip():
            return None
        return self.repeater.prompts.question_tokens(example.question + example.prefix)


class Trial:
    """A trial is also the `PromptSource` of its request."""

    rewritten: Rewritten | None = None
    earlier: Scores | None = None
    """The selector's scores of the opening, if that is a document."""

    def __init__(self, tokenized: TokenizedExample, setting: Setting) -> None:
        self.tokenized, self.setting = tokenized, setting
        self.example, self.repeater = tokenized.example, tokenized.repeater

    @property
    def layout(self) -> Layout:
        return self.tokenized.layout

    @property
    def can_share_a_prefill(self) -> bool:
        """A setting with a mode runs alone, and so does a repetition after an early cut."""
        repeats = self.setting.repeat != "none"
        return not (self.setting.mode.in_use or (repeats and self.tokenized.opening))

    @cached_property
    def engine(self) -> Engine[Any]:
        return self.repeater.model.engine(self.setting.plan.policy, self.setting.plan.evicts)

    @property
    def preview(self) -> Prompt | None:
        return None if self.rewritten else self.repeater.preview(self.layout, self.earlier)

    def resolve(self, activations: Activations | None) -> Prompt:
        prompts, context = self.repeater.prompts, self.repeater.planner.context
        engine = self.engine  # A model that cannot evict ends the run, and not just this trial.
        try:
            if self.rewritten is None:
                self.rewritten = self.repeater.rewrite(self.layout, activations, self.earlier)
            prompt = dataclasses.replace(self.rewritten.prompt, question=self.tokenized.question)
            context.require_fits(len(prompt.ids) + self.example.longest_answer(prompts) - 1)
            if self.example.choices:  # The last token's logits must come from after the cut.
                prompt = dataclasses.replace(prompt, ids=prompt.ids[:-1])
            if engine.schedule(prompt=prompt).replays(len(prompt.ids)):
                replay_size(len(prompt.ids), prompts, context.length)
        except torch.OutOfMemoryError:
            raise
        except KvsiftError as error:
            raise RefusedError(str(error)) from error
        return prompt

    def request(self, params: SamplingParams, *stops_and_stream: Any) -> Request:
        request = Request(self, params, *stops_and_stream, policy=self.setting.plan.policy)
        request.answer_tokens = 0 if self.example.choices else params.max_new_tokens
        return request

    def prefill_flops(self, kept: int) -> int:
        """Returns the FLOPs of its prefill, and of choosing its repetition and its cut."""
        assert self.rewritten is not None
        repeater, flops, plain = self.repeater, self.repeater.model.flops, len(self.layout.plain)
        prompt = dataclasses.replace(self.rewritten.prompt, question=self.tokenized.question)
        first_cut, length = self.tokenized.opening or prompt, len(prompt.ids)
        schedule = self.engine.schedule(prompt.policy, first_cut)
        total, start = flops.head, 0
        for stop, guide in [*early_chunks(prompt, 0, schedule, kept), (length, [])]:
            past, new = min(start, kept), stop - start
            total += (flops.early_chunk if stop < length else flops.passing)(new + len(guide), past)
            if schedule.replays(len(first_cut.ids)):
                replayed = min(stop, len(first_cut.ids))
                size = replay_size(replayed, repeater.prompts, repeater.planner.context.length)
                total += sum(
                    flops.passing(min(size, new - n), past + new) for n in range(0, new, size)
                )
            start = stop
        selector = selector_of(repeater)
        if selector is None:
            return total + repeater.method.writing_flops(
                repeater, plain, self.rewritten.repeated_tokens
            )
        capture = selector.capture or CaptureSpec()
        if isinstance(repeater, BorrowedRepeater):
            flops = repeater.picker.model.flops
            total += flops.reading(plain, max(capture.layers, default=None))
        return total + flops.head * plain * capture.losses


def prefill(
    scheduler: Scheduler,
    trials: Sequence[Trial],
    requests: list[Request],
    shared: SharedPrefill | None = None,
) -> Tensor:
    """Prefills each trial's request, after its opening if it has one. Returns their logits."""
    for trial, request in zip(trials, requests, strict=True):
        if opening := trial.tokenized.opening:
            first = Request(dataclasses.replace(opening), policy=request.policy)
            first.answer_tokens = 0 if opening.is_document else request.answer_tokens
            request.parents = [first]
    firsts = [request.parents[0] if request.parents else request for request in requests]
    if shared is None:
        logits = scheduler.prefill(firsts)
    else:
        logits = torch.cat(
            [
                _from_forks(scheduler, list(same), shared, ids)
                for ids, same in groupby(firsts, lambda first: first.prompt.resolve(None).ids)
            ]
        )
    for row, (trial, request, first) in enumerate(zip(trials, requests, firsts, strict=True)):
        if first is not request:
            if trial.tokenized.opening and trial.tokenized.opening.is_document:
                trial.earlier = trial.repeater.document_scores(
                    first.sequence.ids, first.activations
                )
            request.parents, first.sequence = [first.sequence], None
            logits[row] = scheduler.prefill([request])[0]
            request.parents = []
    return logits


def _from_forks(
    scheduler: Scheduler, requests: list[Request], shared: SharedPrefill, ids: list[int]
) -> Tensor:
    for request in requests:
        request.start = shared.fork(ids)
    return scheduler.prefill(requests)
