"""Runs every setting on one example. Settings share one prefill where they can."""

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
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate import metrics
from kvsift.evaluate.answers import Chosen, Predictions, Predictor, answer_options, shown_answer
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import OUT_OF_MEMORY
from kvsift.evaluate.repeaters import repeater_of
from kvsift.evaluate.settings import FULL, Setting
from kvsift.evaluate.shared_prefill import SharedPrefill
from kvsift.evaluate.trial import RefusedError, TokenizedExample, Trial, prefill
from kvsift.workers.local import Loaded

Outcome = dict[str, Any]
_DOCUMENT = "document"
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
    tokenized = cache(partial(TokenizedExample, example, conditions.before_question))
    return [Trial(tokenized(repeater_of(loaded, s, conditions.gates)), s) for s in settings]


def sweep_example(
    loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
) -> dict[str, Outcome]:
    """Returns each setting's outcome by label. The full cache always runs, as the reference."""
    return Sweep(loaded, conditions, example, settings).run()


class Sweep:
    def __init__(
        self, loaded: Loaded, conditions: Conditions, example: Example, settings: Sequence[Setting]
    ) -> None:
        self._loaded, self._conditions, self._example = loaded, conditions, example
        self._reference: tuple[list[int], Predictions] | None = None  # The full cache's answer.
        self._outcomes: dict[str, Outcome] = {}
        unique = dict.fromkeys([FULL, *settings])
        ordered = sorted(unique, key=lambda setting: (setting.repeat != "none", setting.repeat))
        self._trials = trials_of(loaded, conditions, example, ordered)

    def run(self, share: bool = True) -> dict[str, Outcome]:
        for trial in self._trials:
            try:
                _ = trial.layout
            except KvsiftError as error:
                self._fail(trial, str(error))
        engine = self._trials[0].engine
        can_share = share and engine.capabilities.shared_prefill
        if can_share and not self._fits(partial(self._run_shared, Scheduler(engine))):
            self._loaded.kept.pop(_DOCUMENT, None)  # The trials that are left need its memory.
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
            pass  # The error's traceback holds the tensors until this block ends.
        else:
            return True
        gc.collect()
        return False

    def _run_shared(self, scheduler: Scheduler) -> None:
        """Answers the trials that can share a prefill, in batches that are predicted to fit."""
        trials = [trial for trial in self._unfinished() if trial.can_share_a_prefill]
        if not trials:
            return
        scorers = (t.repeater.cut_scorer or t.setting.plan.policy.scorer for t in trials)
        shared = SharedPrefill(scheduler, filter(None, scorers), [t.repeater for t in trials])
        engine, layout, example = scheduler.engine, trials[0].layout, self._example
        document = example.opening(layout.turn, layout.plain) if example.shares_context else []
        key = document, [trial.setting for trial in trials]
        shared.prefixes = self._take_cached_document(key)
        cached = sum(prefix.sequence.nbytes for prefix in shared.prefixes)
        free = (free_memory(engine) or sys.maxsize) + cached
        if (room := free - (engine.predicted_bytes(engine.policy, [len(layout.plain)]) or 0)) < 0:
            return  # A trial that runs alone and evicts never holds the whole prompt.
        if document:  # The next example may ask about it too, so the worker keeps its prefill.
            shared.add_prefix(document)
            self._loaded.kept[_DOCUMENT] = key, list(shared.prefixes)
        if repeating := next((t.layout for t in trials if t.layout.head != t.layout.plain), None):
            shared.add_prefix(repeating.stem)
        self._choose_repetitions(trials, shared)
        batches = _batches([t for t in self._unfinished() if t in trials], room)
        for batch in batches:
            self._answer(scheduler, batch, shared, is_last=batch is batches[-1])

    def _take_cached_document(self, key: object) -> list[Request]:
        """Returns the previous example's prefill if it has this key, and otherwise frees it."""
        cached_key, prefixes = self._loaded.kept.pop(_DOCUMENT, (None, []))
        return prefixes if cached_key == key else []

    def _choose_repetitions(self, trials: list[Trial], shared: SharedPrefill) -> None:
        """Chooses each repetition once for all its policies. A trial that is refused fails."""
        for _, group in groupby(trials, lambda trial: trial.repeater):
            rewritten = None
            for trial in group:
                trial.rewritten = rewritten
                try:
                    preview = trial.preview
                    trial.resolve(shared.add_prefix(preview.ids) if preview else None)
                except RefusedError as error:
                    self._fail(trial, str(error))
                rewritten = trial.rewritten

    def _answer(
        self,
        scheduler: Scheduler,
        trials: list[Trial],
        shared: SharedPrefill | None = None,
        is_last: bool = False,
    ) -> None:
        """Prefills and decodes the trials as one batch, and records their outcomes."""
        example, model, beams = self._example, self._loaded.model, self._conditions.beams
        requests = [trial.request(*answer_options(example, model, beams)) for trial in trials]
        logits = prefill(scheduler, trials, requests, shared)
        if shared and is_last:
            shared.free()
        engine, sequences = scheduler.engine, [request.sequence for request in requests]
        usage = list(map(engine.usage, sequences))
        rewritten = [trial.rewritten for trial in trials if trial.rewritten]
        if example.choices:
            logits = engine.feed(sequences, [turn.prompt.ids[-1] for turn in rewritten])
        for token in example.lead_tokens(model.prompts):
            logits = engine.feed(sequences, [token] * len(trials))
        predictors = list(map(partial(Predictor, engine), requests, logits))
        streams = [request.stream for request in requests if request.stream]
        if example.choices:
            answers = [predictor.choose(example, model.prompts) for predictor in predictors]
        else:
            scheduler.begin(requests, logits)
            scheduler.run()
            answers = [
                Chosen(shown_answer(streams[row]), r.tokens) for row, r in enumerate(requests)
            ]
        for row, (trial, (text, tokens, logprob)) in enumerate(zip(trials, answers, strict=True)):
            self._outcomes[trial.setting.label] = {
                "output": text,
                "score": metrics.score(text, example),
                **({} if logprob is None else {"logprob": logprob}),
                **self._fidelity(trial, predictors[row], tokens),
                **({"reasoning": reasoning} if (reasoning := streams[row].reasoning) else {}),
                **({"calls": calls} if (calls := list(map(list, streams[row].calls))) else {}),
                "new_tokens": len(tokens),
                "cut_short": requests[row].finish_reason == "length",
                "prompt_tokens": len(trial.layout.plain),
                "repeated_tokens": rewritten[row].repeated_tokens,
                "kept_tokens": usage[row].kept_tokens,
                "cache_bytes": usage[row].cache_bytes,
                "held_bytes": usage[row].held_bytes,
                "prefill_flops": trial.prefill_flops(usage[row].kept_tokens),
                "gate_flops": trial.gate_flops,
            }

    def _fidelity(self, trial: Trial, predictor: Predictor, answer: list[int]) -> dict[str, float]:
        """Returns how closely a trial predicts the full cache's answer, if there is one."""
        if trial.setting == FULL:
            self._reference = answer, predictor.predictions(answer)
            return {"kl": 0.0, "top1": 1.0, "same_next_token": 1.0}
        if self._reference is None:
            return {}
        tokens, expected = self._reference
        return expected.distance(predictor.predictions(tokens))


def _batches(trials: list[Trial], room: int) -> list[list[Trial]]:
    """Divides the trials into batches that fit in `room` bytes. A larger trial runs alone."""
    batches, left = list[list[Trial]](), 0
    for trial in trials:
        prompt = trial.resolve(None)
        held = trial.engine.schedule(trial.policy, prompt).held(len(prompt.ids), wide=True)
        if (needed := _COPIES * held * trial.engine.token_bytes) > left or not batches:
            batches.append([])
            left = room
        batches[-1].append(trial)
        left -= needed
    return batches
