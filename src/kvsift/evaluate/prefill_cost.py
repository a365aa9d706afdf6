"""The arithmetic of one trial's reading, with what it takes to choose a repetition or a cut."""

import dataclasses
from typing import Any

from kvsift.evaluate.flops import Flops
from kvsift.evaluate.repeaters import Borrowed, selector_of
from kvsift.evaluate.trial import Trial
from kvsift.paged.chunks import early_chunks
from kvsift.paged.replay import replay_size
from kvsift.repeat.methods import Lingua, LinguaOfFull, Summary
from kvsift.workers.local import Loaded


def prefill_flops(loaded: Loaded, trial: Trial, kept: int) -> int:
    return _reading(_flops_of(loaded, loaded.model), trial, kept) + _choosing(loaded, trial)


def _flops_of(loaded: Loaded, model: Any) -> Flops:
    return loaded.once(("flops", model), lambda: Flops(model))


def _reading(own: Flops, trial: Trial, kept: int) -> int:
    planner = trial.repeater.planner
    prompt = dataclasses.replace(trial.rewritten.prompt, question=trial.question)
    policy, replays = trial.cut_by(trial.first_cut(prompt))
    tokens, total, start = len(prompt.ids), own.head, 0
    for stop, guide in [*early_chunks(prompt, 0, policy, kept), (tokens, [])]:
        past, new = min(start, kept), stop - start
        total += (own.early_chunk if stop < tokens else own.passing)(new + len(guide), past)
        if replays:
            size = replay_size(
                min(stop, len(trial.opening) or stop), planner.prompts, planner.context.length
            )
            total += sum(own.passing(min(size, new - at), past + new) for at in range(0, new, size))
        start = stop
    return total


def _choosing(loaded: Loaded, trial: Trial) -> int:
    repeater, prompt = trial.repeater, len(trial.layout.plain)
    method, own = repeater.planner.method, _flops_of(loaded, loaded.model)
    if (selector := selector_of(repeater)) is not None:
        wanted = selector.wanted
        if not isinstance(repeater, Borrowed):
            return own.head * prompt * wanted.losses
        picker = _flops_of(loaded, repeater.picker.model)
        reading = picker.reading(prompt, max(wanted.layers, default=None))
        return reading + picker.head * prompt * wanted.losses
    if isinstance(method, Summary):
        written = trial.rewritten.repeated_tokens
        return own.reading(prompt + written) + own.head * written
    if isinstance(method, Lingua):
        compressor = _flops_of(loaded, repeater.compress.model)
        tokens = prompt * (1 + isinstance(method, LinguaOfFull))
        return compressor.reading(tokens) + compressor.head * tokens
    return 0
