"""One setting on one example, and the two ways to read its prompt: alone, or with the others."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.sequence import Row
from kvsift.engine.batch import Batch, SiftedBatch, empty_batch
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.engine.replay import replay_size
from kvsift.engine.shared_prefill import SharedReading, Sharing
from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import Setting
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers import H2O, Trail
from kvsift.integrations.transformers.cache import Cache
from kvsift.models.capture import CaptureSpec
from kvsift.reader.plan import Plan
from kvsift.repeat.layout import Layout
from kvsift.repeat.methods import FullH2O, FullTrail
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores


class RefusedError(KvsiftError):
    """This setting cannot run on this example, though others can."""


@dataclass(eq=False)
class Posed:
    """An example as one repeater tokenises it, whatever the policy."""

    example: Example
    repeater: Repeater
    before_question: bool

    @cached_property
    def layout(self) -> Layout:
        planner = self.repeater.planner
        return planner.lay_out(self.example.turn(planner.prompts))

    @cached_property
    def opening(self) -> list[int]:
        """What is cut before the question is read, if anything."""
        layout = self.layout
        return self.example.opening(layout.turn, layout.plain) if self.before_question else []

    @cached_property
    def question(self) -> int | None:
        """Its tokens, with the start of the answer."""
        prompts, example = self.repeater.planner.prompts, self.example
        if not example.question.strip():
            return None
        return prompts.question_tokens(example.question + example.prefix)


class Trial:
    rewritten: Rewritten
    """Once its prompt is known."""

    def __init__(self, posed: Posed, setting: Setting) -> None:
        self._posed, self.setting = posed, setting
        self.example, self.repeater = posed.example, posed.repeater

    @property
    def layout(self) -> Layout:
        return self._posed.layout

    @property
    def opening(self) -> list[int]:
        return self._posed.opening

    @property
    def shares_a_reading(self) -> bool:
        """What is repeated after an early cut depends on the cut. A mode is a whole batch's."""
        repeats = self.setting.repeat != "none"
        return not (self.setting.mode.in_use or (repeats and self.opening))

    @property
    def question(self) -> int | None:
        return self._posed.question

    def first_cut(self, prompt: Prompt) -> Prompt:
        return Prompt.document(self.opening, prompt.policy) if self.opening else prompt

    def under_its_policy(self, prompt: Prompt) -> Prompt:
        """Refuses one that its policy would replay with no room to."""
        policy = self.rewritten.prompt.policy or self.setting.plan.policy
        prompt, planner = dataclasses.replace(prompt, policy=policy), self.repeater.planner
        if self.cut_by(prompt)[1]:
            try:
                replay_size(len(prompt.ids), planner.prompts, planner.context.length)
            except KvsiftError as error:
                raise RefusedError(str(error)) from error
        return prompt

    def cut_by(self, prompt: Prompt) -> tuple[Policy, bool]:
        """The policy that would cut `prompt`, and whether it would replay it."""
        policy = prompt.policy or self.setting.plan.policy
        if policy.scorer is None:
            return policy, False
        policy = self._cache._policy_for(prompt)
        return policy, policy.replays(len(prompt.ids), self._cache._token_bytes)

    @cached_property
    def _cache(self) -> Cache:
        batch = self.new_batch(self.repeater.model)
        assert isinstance(batch, SiftedBatch)
        return batch.cache

    def prompt(self, prefill_start: PrefillStart, earlier: Scores | None = None) -> Prompt:
        planner = self.repeater.planner
        try:
            self.rewritten = self.repeater.rewrite(self.layout, prefill_start, earlier)
            prompt = self.rewritten.prompt
            answer = self.example.longest_answer(planner.prompts)
            planner.context.require_fits(len(prompt.ids) + answer - 1)
        except torch.OutOfMemoryError:
            raise
        except KvsiftError as error:
            raise RefusedError(str(error)) from error
        # A choice is read off the first logits, which would come from before the cut.
        ids = prompt.ids[:-1] if self.example.choices else prompt.ids
        return dataclasses.replace(prompt, ids=ids, question=self.question)

    def new_batch(self, model: Any) -> Batch:
        plan = self.setting.plan
        return empty_batch(model, plan.policy, False, plan.evicts, self.repeater.planner.prompts)

    def read_alone(self, batch: Batch) -> Tensor:
        """As the reader would. Returns [1, vocabulary] logits."""
        earlier: Scores | None = None

        def opening(prefill_start: PrefillStart) -> Prompt:
            nonlocal earlier
            earlier = self.repeater.score_opening(prefill_start, self.opening)
            return Prompt.document(self.opening)

        if self.opening:
            batch.read([opening])
        return batch.read(
            [lambda prefill_start: self.under_its_policy(self.prompt(prefill_start, earlier))]
        )


class Together:
    """Trials of one example. What their prompts have in common is read once."""

    def __init__(self, batch: SiftedBatch, trials: Sequence[Trial], on_host: bool) -> None:
        self._batch, self._engine = batch, batch.engine
        sharing = Sharing(_scorers(trials), _wanted(trials), on_host)
        self._reading: SharedReading = self._engine.shared_reading(batch.cache, sharing)
        self.prompts: dict[Trial, Prompt] = {}
        self.refused: dict[Trial, RefusedError] = {}
        layout = next((t.layout for t in trials if t.layout.head != t.layout.plain), None)
        with self._engine.reading():
            if layout and layout.stem:
                self._reading.prefill_start(layout.stem, CaptureSpec())
            for _, same in groupby(trials, lambda trial: trial.repeater):
                self._settle_prompts(list(same))

    def _settle_prompts(self, trials: list[Trial]) -> None:
        """A repetition is chosen once for all its policies."""
        try:
            prompt = trials[0].prompt(self._reading.prefill_start)
        except RefusedError as error:
            self.refused |= dict.fromkeys(trials, error)
            return
        for trial in trials:
            trial.rewritten = trials[0].rewritten
            try:
                self.prompts[trial] = trial.under_its_policy(prompt)
            except RefusedError as error:
                self.refused[trial] = error

    def read(self, trials: Sequence[Trial]) -> Tensor:
        """Make the batch hold these trials' rows. Returns [rows, vocabulary] logits."""
        self._batch.hold([])
        first_cuts = [trial.first_cut(self.prompts[trial]) for trial in trials]
        rows: list[Row] = []
        logits: list[Tensor] = []
        with self._engine.reading():
            for _, same in groupby(first_cuts, lambda prompt: prompt.ids):
                cut, last = self._reading.cut(list(same))
                rows += cut
                logits += [last] * len(cut)
        for at, trial in enumerate(trials):
            if trial.opening:
                rows[at], output = self._engine.go_on(
                    self._batch.cache, rows[at], self.prompts[trial]
                )
                logits[at] = output.logits[:, -1]
        self._batch.hold(rows)
        return torch.cat(logits)

    def let_go(self) -> None:
        """Free the shared prefill, once nothing more will be cut from it."""
        del self._reading


def _scorers(trials: Sequence[Trial]) -> list[Scorer]:
    def scorer_of(plan: Plan) -> Scorer | None:
        if isinstance(plan.method, FullTrail):
            return Trail()
        return H2O() if isinstance(plan.method, FullH2O) else plan.policy.scorer

    return [scorer for trial in trials if (scorer := scorer_of(trial.setting.plan)) is not None]


def _wanted(trials: Sequence[Trial]) -> CaptureSpec:
    each = [trial.repeater.selector.wanted for trial in trials if trial.repeater.selector]
    return CaptureSpec(
        layers=tuple(sorted({layer for wanted in each for layer in wanted.layers})),
        losses=any(wanted.losses for wanted in each),
        attention=any(wanted.attention for wanted in each),
    )
