"""Every setting on one example."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from kvsift.engine.full_cache import free_memory
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate import metrics
from kvsift.evaluate.answers import Answers, Reference, answer_options
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import OUT_OF_MEMORY
from kvsift.evaluate.repeaters import repeater_of
from kvsift.evaluate.settings import FULL, Setting
from kvsift.evaluate.shared_prefill import SharedPrefill
from kvsift.evaluate.trial import RefusedError, TokenizedExample, Trial, prefill
from kvsift.workers.local import Loaded

Outcome = dict[str, Any]
_COPIES = 2  # What a trial keeps is held twice while it is copied into blocks.


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What all of a run's settings have in common."""

    before_question: bool = False
    beams: int = 1
    gates: Path | None = None


def trials_of(
    loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
) -> list[Trial]:
    tokenized = cache(
        lambda repeater: TokenizedExample(example, repeater, conditions.before_question)
    )
    return [Trial(tokenized(repeater_of(loaded, s, conditions.gates)), s) for s in settings]


def sweep_example(
    loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
) -> dict[str, Outcome]:
    """By label. The full cache always runs, since fidelity is measured from it."""
    return Sweep(loaded, conditions, example, settings).run()


class Sweep:
    def __init__(
        self, loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
    ) -> None:
        self._loaded, self._conditions, self._example = loaded, conditions, example
        self._reference: Reference | None = None
        self._outcomes: dict[str, Outcome] = {}
        ordered = sorted(
            dict.fromkeys([FULL, *settings]), key=lambda s: (s.repeat != "none", s.repeat)
        )
        self._trials = trials_of(loaded, conditions, example, ordered)

    def run(self, share: bool = True) -> dict[str, Outcome]:
        for trial in self._trials:
            try:
                _ = trial.layout
            except KvsiftError as error:
                self._fail(trial, str(error))
        engine = self._trials[0].engine
        if share and engine.capabilities.shared_prefill:
            self._fits(partial(self._together, Scheduler(engine)))
        for trial in self._unfinished():
            try:
                if not self._fits(partial(self._answer, Scheduler(trial.engine), [trial])):
                    self._fail(trial, OUT_OF_MEMORY)
            except RefusedError as error:
                self._fail(trial, str(error))
        return self._outcomes

    def _unfinished(self) -> list[Trial]:
        return [trial for trial in self._trials if trial.setting.label not in self._outcomes]

    def _fail(self, trial: Trial, reason: str) -> None:
        self._outcomes[trial.setting.label] = {"failure": reason}

    def _fits(self, work: Callable[[], None]) -> bool:
        """Does the work, and returns whether it finished without running out of memory."""
        try:
            with self._trials[0].engine.running():
                work()
        except torch.OutOfMemoryError:
            pass  # Its traceback holds the tensors until this block ends.
        else:
            return True
        gc.collect()
        return False

    def _together(self, scheduler: Scheduler) -> None:
        """Answers the trials that can share a prefill, in batches that are predicted to fit."""
        if not (trials := [trial for trial in self._unfinished() if trial.can_share_a_prefill]):
            return
        engine, length = scheduler.engine, len(trials[0].layout.plain)
        free = free_memory(engine) or sys.maxsize
        if (room := free - (engine.predicted_bytes(engine.policy, [length]) or 0)) < 0:
            return  # Alone, a trial that evicts never holds the whole prompt.
        shared = self._shared_prefill(scheduler, trials)
        for _, same in groupby(trials, lambda trial: trial.repeater):
            rewritten = None  # A repetition is chosen once for all its policies.
            for trial in same:
                trial.rewritten = rewritten
                try:
                    trial.resolve(shared.activations(trial.preview))
                except RefusedError as error:
                    self._fail(trial, str(error))
                rewritten = trial.rewritten
        batches, left = list[list[Trial]](), 0
        for trial in (trial for trial in self._unfinished() if trial in trials):
            prompt = trial.resolve(None)
            held = trial.engine.schedule(prompt=prompt).held(len(prompt.ids), wide=True)
            if (needed := _COPIES * held * engine.token_bytes) > left or not batches:
                batches.append([])
                left = room
            batches[-1].append(trial)
            left -= needed
        for batch in batches:
            self._answer(scheduler, batch, shared)

    def _shared_prefill(self, scheduler: Scheduler, trials: list[Trial]) -> SharedPrefill:
        scorers = (t.repeater.cut_scorer or t.setting.plan.policy.scorer for t in trials)
        shared = SharedPrefill(scheduler, filter(None, scorers), [t.repeater for t in trials])
        # The next example may ask about the same document, so that stays with the worker.
        earlier_key, earlier = self._loaded.kept.pop("document", (None, None))
        layout, example = trials[0].layout, self._example
        if example.shares_context and (ids := example.opening(layout.turn, layout.plain)):
            key = ids, [trial.setting for trial in trials]
            shared, earlier = earlier if earlier_key == key else shared, None
            shared.keep(ids)
            self._loaded.kept["document"], shared = (key, shared), shared.branch()
        if repeating := next((t.layout for t in trials if t.layout.head != t.layout.plain), None):
            shared.keep(repeating.stem)
        return shared

    def _answer(
        self, scheduler: Scheduler, trials: list[Trial], shared: SharedPrefill | None = None
    ) -> None:
        example, model = self._example, self._loaded.model
        requests = [
            t.request(*answer_options(example, model, self._conditions.beams)) for t in trials
        ]
        logits = prefill(scheduler, trials, requests, shared)
        held = [scheduler.engine.usage(request.sequence) for request in requests]
        rewritten = [trial.rewritten for trial in trials if trial.rewritten]
        if example.choices:
            logits = scheduler.feed(requests, [turn.prompt.ids[-1] for turn in rewritten])
        for token in example.lead_tokens(model.prompts):
            logits = scheduler.feed(requests, [token] * len(trials))
        answers = Answers(scheduler, requests, logits, example, model.prompts)
        for row, trial in enumerate(trials):
            fidelity: dict[str, float] = {}
            if trial.setting == FULL:
                self._reference = answers.reference(row)
                fidelity = {"kl": 0.0, "top1": 1.0, "same_next_token": 1.0}
            elif reference := self._reference:
                predictions = answers.predictions(row, reference.tokens)
                fidelity = reference.predictions.distance(predictions)
            self._outcomes[trial.setting.label] = {
                "output": answers.texts[row],
                "score": metrics.score(answers.texts[row], example),
                **fidelity,
                **({"reasoning": own} if (own := answers.reasoning[row]) else {}),
                "new_tokens": len(answers.tokens[row]),
                "cut_short": answers.cut_short[row],
                "prompt_tokens": len(trial.layout.plain),
                "repeated_tokens": rewritten[row].repeated_tokens,
                "kept_tokens": held[row].kept_tokens,
                "cache_bytes": held[row].cache_bytes,
                "held_bytes": held[row].held_bytes,
                "prefill_flops": trial.prefill_flops(held[row].kept_tokens),
            }
