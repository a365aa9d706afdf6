"""Measures each setting's latency, throughput and peak memory alone, at one output length."""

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
    """Returns each setting's figures by label. The order of settings is reversed each round."""
    example = dataclasses.replace(example, choices=(), max_new_tokens=1)
    figures: dict[str, dict[str, Any]] = {}

    def run(setting: Setting) -> tuple[float, float]:
        (trial,) = trials_of(loaded, conditions, example, [setting])
        scheduler, started = Scheduler(trial.engine), time.perf_counter()
        request = trial.request(SamplingParams(max_new_tokens=TIMED_TOKENS))
        scheduler.begin([request], prefill(scheduler, [trial], [request], shared=None))
        first_token = time.perf_counter()
        scheduler.run()
        decode_seconds = time.perf_counter() - first_token
        return first_token - started, (len(request.tokens) - 1) / decode_seconds

    for number in range(rounds + 1):
        for setting in settings[:: -1 if number % 2 else 1]:
            row = figures.setdefault(setting.label, {"ttft_s": [], "tokens_per_s": []})
            try:
                if number == 0:  # This round is not timed: it warms up, and profiling is slow.
                    row["peak_bytes"] = peak_bytes(loaded.model.device, run, setting)
                elif "failure" not in row:
                    ttft_s, tokens_per_s = run(setting)
                    row["ttft_s"].append(ttft_s)
                    row["tokens_per_s"].append(tokens_per_s)
            except (KvsiftError, torch.OutOfMemoryError) as error:
                is_oom = isinstance(error, torch.OutOfMemoryError)
                figures[setting.label] = {"failure": OUT_OF_MEMORY if is_oom else str(error)}
    return figures


def peak_bytes(device: torch.device, work: Callable[..., object], *arguments: Any) -> int:
    """Returns the peak bytes of the tensors that `work` allocates."""
    if device.type == "cuda":
        gpus = range(torch.cuda.device_count())
        before = sum(map(torch.cuda.memory_allocated, gpus))
        for gpu in gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        work(*arguments)
        return sum(map(torch.cuda.max_memory_allocated, gpus)) - before
    # Resident memory would show what the allocator kept from the previous setting.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work(*arguments)
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in changes), default=0)
