"""Latency, throughput and peak memory: of one setting alone, at a fixed output length."""

import dataclasses
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import OUT_OF_MEMORY
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.sweep import Conditions, trials_of
from kvsift.evaluate.trial import prefill
from kvsift.workers.local import Loaded

TIMED_TOKENS = 32


def time_settings(
    loaded: Loaded, conditions: Conditions, example: Example, settings: list[Setting], rounds: int
) -> dict[str, dict[str, Any]]:
    """By label. One worker times them all, in an order that is reversed each round."""
    example = dataclasses.replace(example, choices=(), max_new_tokens=1)
    figures: dict[str, dict[str, Any]] = {}

    def run(setting: Setting) -> tuple[float, float]:
        (trial,) = trials_of(loaded, conditions, example, [setting])
        scheduler, started = Scheduler(trial.engine), time.perf_counter()
        request = trial.request(SamplingParams(max_new_tokens=TIMED_TOKENS))
        scheduler.begin([request], prefill(scheduler, [trial], [request]))
        first = time.perf_counter()
        scheduler.run()
        return first - started, (len(request.tokens) - 1) / (time.perf_counter() - first)

    for number in range(rounds + 1):
        for setting in settings[:: -1 if number % 2 else 1]:
            own = figures.setdefault(setting.label, {"ttft_s": [], "tokens_per_s": []})
            try:
                if number == 0:  # Watching memory slows it, and this pays for first use.
                    own["peak_bytes"] = peak_bytes(loaded.model.device, run, setting)
                elif "failure" not in own:
                    ttft_s, tokens_per_s = run(setting)
                    own["ttft_s"].append(ttft_s)
                    own["tokens_per_s"].append(tokens_per_s)
            except (KvsiftError, torch.OutOfMemoryError) as error:
                full = isinstance(error, torch.OutOfMemoryError)
                figures[setting.label] = {"failure": OUT_OF_MEMORY if full else str(error)}
    return figures


def peak_bytes(device: torch.device, work: Callable[..., object], *arguments: Any) -> int:
    """The most that tensors held at once, beyond what was there before."""
    if device.type == "cuda":
        gpus = range(torch.cuda.device_count())
        before = sum(map(torch.cuda.memory_allocated, gpus))
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        work(*arguments)
        return sum(map(torch.cuda.max_memory_allocated, gpus)) - before
    # Resident memory would show what the allocator kept from the setting before.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work(*arguments)
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in changes), default=0)
