"""One setting on one example, and the two ways to prefill its prompt: alone, or with the others."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.engine.create import create_engine
from kvsift.engine.engine import Engine, PrefillJob
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.engine.sequence import PagedSequence
from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import Setting
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers import H2O, Trail
from kvsift.models.capture import CaptureSpec
from kvsift.models.support import Context
from kvsift.paged.engine import PagedEngine
from kvsift.paged.replay import replay_size
from kvsift.paged.shared_prefill import SharedPrefill, Sharing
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
        """What is cut before the question is read, if anything: a document, or an earlier turn."""
        layout = self.layout
        if self.before_question and not self.earlier_turn:
            return self.example.opening(layout.turn, layout.plain)
        return self.earlier_turn

    @cached_property
    def earlier_turn(self) -> list[int]:
        """The last turn's prompt, if it is most of this one and so would have been cut."""
        plain = self.layout.plain
        ids = self.example.earlier_turn(self.repeater.planner.prompts)
        return ids if 2 * len(ids) > len(plain) and plain[: len(ids)] == ids else []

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
    def shares_a_prefill(self) -> bool:
        """What is repeated after an early cut depends on the cut. A mode is a whole batch's."""
        repeats = self.setting.repeat != "none"
        return not (self.setting.mode.in_use or (repeats and self.opening))

    @property
    def question(self) -> int | None:
        return self._posed.question

    def first_cut(self, prompt: Prompt) -> Prompt:
        if self._posed.earlier_turn:
            return Prompt(self.opening, prompt.policy)
        if self.opening:
            return Prompt.document(self.opening, prompt.policy and prompt.policy.in_one_stage)
        return prompt

    def under_its_policy(self, prompt: Prompt) -> Prompt:
        """Refuses one that its policy would replay with no room to."""
        policy = self.rewritten.prompt.policy or self.setting.plan.policy
        planner = self.repeater.planner
        if not self.example.choices:
            policy = policy.first_stage(Context.of(self.repeater.model.config).length)
        prompt = dataclasses.replace(prompt, policy=policy)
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
        assert isinstance(self.engine, PagedEngine)
        policy = self.engine.setup.policy_for(prompt)
        return policy, policy.replays(len(prompt.ids), self.engine.setup.token_bytes)

    @cached_property
    def engine(self) -> Engine[Any]:
        plan, repeater = self.setting.plan, self.repeater
        return create_engine(repeater.model, plan.policy, plan.evicts, repeater.planner.prompts)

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

    def prefill_alone(self, answer_tokens: int) -> tuple[list[Any], Tensor]:
        """As the reader would. Returns the one sequence, and [1, vocabulary] logits."""
        earlier: Scores | None = None

        def opening(prefill_start: PrefillStart) -> Prompt:
            nonlocal earlier
            earlier = self.repeater.score_opening(prefill_start, self.opening)
            return Prompt.document(self.opening)

        def whole(prefill_start: PrefillStart) -> Prompt:
            return self.under_its_policy(self.prompt(prefill_start, earlier))

        first = PrefillJob(opening)
        if self._posed.earlier_turn:
            first = PrefillJob(Prompt(self.opening), answer_tokens=answer_tokens)
        parents = [self.engine.prefill([first])[0][0]] if self.opening else []
        job = PrefillJob(whole, parents, answer_tokens=answer_tokens)
        ((sequence, output),) = self.engine.prefill([job])
        return [sequence], output.logits[:, -1]


class Together:
    """Trials of one example. What their prompts have in common is prefilled once."""

    def __init__(
        self, engine: PagedEngine, trials: Sequence[Trial], on_host: bool, kept: dict[object, Any]
    ) -> None:
        """`kept` holds a document's prefill from one example to the next."""
        self._engine = engine
        sharing = Sharing(_scorers(trials), _wanted(trials), on_host)
        self._prefill = SharedPrefill(engine.setup, sharing)
        self.prompts: dict[Trial, Prompt] = {}
        self.refused: dict[Trial, RefusedError] = {}
        layout = next((t.layout for t in trials if t.layout.head != t.layout.plain), None)
        with self._engine.runner.prefilling():
            self._resume_the_document(trials, on_host, kept)
            if layout and layout.stem:
                self._prefill.start(layout.stem, CaptureSpec())
            for _, same in groupby(trials, lambda trial: trial.repeater):
                self._settle_prompts(list(same))

    def _resume_the_document(
        self, trials: Sequence[Trial], on_host: bool, kept: dict[object, Any]
    ) -> None:
        was, prefill = kept.pop("document", (None, None))
        if on_host or not (trials and trials[0].example.shares_context):
            return
        layout = trials[0].layout
        ids = trials[0].example.opening(layout.turn, layout.plain)
        if not ids:
            return
        if was != (key := (ids, [trial.setting for trial in trials])):
            (prefill := self._prefill).start(ids, CaptureSpec())
        kept["document"], self._prefill = (key, prefill), prefill.fork()

    def _settle_prompts(self, trials: list[Trial]) -> None:
        """A repetition is chosen once for all its policies."""
        try:
            prompt = trials[0].prompt(self._prefill.start)
        except RefusedError as error:
            self.refused |= dict.fromkeys(trials, error)
            return
        for trial in trials:
            trial.rewritten = trials[0].rewritten
            try:
                self.prompts[trial] = trial.under_its_policy(prompt)
            except RefusedError as error:
                self.refused[trial] = error

    def prefill(self, trials: Sequence[Trial]) -> tuple[list[PagedSequence], Tensor]:
        """Each trial's sequence, and [rows, vocabulary] logits."""
        engine, room = self._engine, trials[0].example.max_new_tokens
        first_cuts = [trial.first_cut(self.prompts[trial]) for trial in trials]
        snapshots: list[Snapshot] = []
        logits: list[Tensor] = []
        with engine.runner.prefilling():
            for _, same in groupby(first_cuts, lambda prompt: prompt.ids):
                kept, last = self._prefill.evict(list(same))
                snapshots += kept
                logits += [last] * len(kept)
        rooms = [0 if trial.opening else room for trial in trials]
        policies = [trial.setting.plan.policy for trial in trials]
        sequences = engine.adopt(snapshots, policies, rooms)
        for at, trial in enumerate(trials):
            if trial.opening:
                job = PrefillJob(self.prompts[trial], [sequences[at]], policies[at], room)
                ((sequences[at], output),) = engine.prefill([job])
                logits[at] = output.logits[:, -1]
        return sequences, torch.cat(logits)

    def let_go(self) -> None:
        """Free the shared prefill, once nothing more will be cut from it."""
        del self._prefill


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
