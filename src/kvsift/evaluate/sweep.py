"""Every setting on one example."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.transfer import Tokens, to_device
from kvsift.engine.engine import Engine
from kvsift.errors import KvsiftError
from kvsift.evaluate import metrics
from kvsift.evaluate.answers import Answers, Reference
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import OUT_OF_MEMORY
from kvsift.evaluate.prefill_cost import prefill_flops
from kvsift.evaluate.repeaters import repeater_of
from kvsift.evaluate.settings import FULL, Setting
from kvsift.evaluate.trial import Posed, RefusedError, Together, Trial
from kvsift.models.running import running
from kvsift.paged.engine import PagedEngine
from kvsift.workers.local import Loaded

Outcome = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What all of a run's settings have in common."""

    before_question: bool = False
    beams: int = 1
    gates: Path | None = None


def trials_of(
    loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
) -> list[Trial]:
    pose = cache(lambda repeater: Posed(example, repeater, conditions.before_question))
    return [Trial(pose(repeater_of(loaded, s, conditions.gates)), s) for s in settings]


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
                self._fail([trial], str(error))
        engine = self._trials[0].engine
        # Some rotations depend on how a sequence was divided into calls, or on its batch.
        plain = engine.context.rope_switch is None and engine.context.rope_stretch is None
        if share and plain and isinstance(engine, PagedEngine):
            shared = [trial for trial in self._left() if trial.shares_a_prefill]
            if not self._fits(lambda: self._all_at_once(engine, shared)):
                self._fits(lambda: self._one_at_a_time(engine, self._left(shared)))
        for trial in self._left():
            self._or_fail(trial, self._alone)
        return self._outcomes

    def _left(self, trials: Sequence[Trial] | None = None) -> list[Trial]:
        among = self._trials if trials is None else trials
        return [trial for trial in among if trial.setting.label not in self._outcomes]

    def _fail(self, trials: Sequence[Trial], reason: str) -> None:
        self._outcomes |= {trial.setting.label: {"failure": reason} for trial in trials}

    def _fits(self, work: Callable[[], None]) -> bool:
        try:
            with running(self._loaded.model):
                work()
        except torch.OutOfMemoryError:
            pass  # Its traceback holds the tensors until this block ends.
        else:
            return True
        gc.collect()
        return False

    def _or_fail(self, trial: Trial, work: Callable[[Trial], None]) -> None:
        try:
            if not self._fits(lambda: work(trial)):
                self._fail([trial], OUT_OF_MEMORY)
        except RefusedError as error:
            self._fail([trial], str(error))

    def _together(self, engine: PagedEngine, trials: Sequence[Trial], on_host: bool) -> Together:
        together = Together(engine, trials, on_host, self._loaded.kept)
        for trial, error in together.refused.items():
            self._fail([trial], str(error))
        return together

    def _all_at_once(self, engine: PagedEngine, trials: Sequence[Trial]) -> None:
        together = self._together(engine, trials, on_host=False)
        if trials := self._left(trials):
            sequences, logits = together.prefill(trials)
            together.let_go()
            self._answer(engine, sequences, logits, trials)

    def _one_at_a_time(self, engine: PagedEngine, trials: Sequence[Trial]) -> None:
        """A trial that does not fit even so is left to run alone, which holds the least."""
        together = self._together(engine, trials, on_host=True)
        for trial in self._left(trials):
            self._fits(partial(self._from_host, engine, together, trial))

    def _from_host(self, engine: PagedEngine, together: Together, trial: Trial) -> None:
        self._answer(engine, *together.prefill([trial]), [trial])

    def _alone(self, trial: Trial) -> None:
        self._answer(trial.engine, *trial.prefill_alone(self._example.max_new_tokens), [trial])

    def _answer(
        self, engine: Engine[Any], sequences: list[Any], logits: Tensor, trials: Sequence[Trial]
    ) -> None:
        held, example = list(map(engine.usage, sequences)), self._example
        lead = example.lead_tokens(trials[0].repeater.planner.prompts)
        fed = [[token] * len(trials) for token in lead]
        if example.choices:
            fed.insert(0, [trial.rewritten.prompt.ids[-1] for trial in trials])
        for step in fed:
            tokens = Tokens(to_device(step, logits.device), step)
            logits = engine.decode(sequences, tokens).logits[:, -1]
        prompts, beams = self._loaded.prompts, self._conditions.beams
        answers = Answers(engine, sequences, logits, example, prompts, beams)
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
                "repeated_tokens": trial.rewritten.repeated_tokens,
                "kept_tokens": held[row].kept_tokens,
                "cache_bytes": held[row].cache_bytes,
                "held_bytes": held[row].held_bytes,
                "prefill_flops": prefill_flops(self._loaded, trial, held[row].kept_tokens),
            }
