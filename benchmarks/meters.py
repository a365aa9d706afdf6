"""Clocks and memory gauges."""

import ctypes
import gc
import re
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from benchmarks.plan import STEPS


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class WeightReads:
    """The limit on decode steps: summing one buffer as large as the weights that a step reads."""

    def __init__(self, model: Any) -> None:
        size = sum(parameter.nbytes for parameter in model.parameters())
        table = model.get_input_embeddings().weight
        if table is not model.get_output_embeddings().weight:
            size -= table.nbytes
        self._buffer = torch.ones(min(size, 2**30) // 4, device=model.device)
        self._share = self._buffer.nbytes / size
        self._seconds: list[float] = []

    def sample(self) -> float:
        """Returns the seconds spent."""
        start = now(self._buffer.device)
        for _ in range(4):
            self._buffer.sum()
        spent = now(self._buffer.device) - start
        self._seconds.append(spent / 4)
        return spent

    def per_second(self) -> float:
        return self._share / fmean(self._seconds)


class TokenClock:
    """Call it as each token's logits arrive. It has the signature of a logits processor."""

    def __init__(
        self, device: torch.device, batch: int, tokens: int, limit: WeightReads | None = None
    ) -> None:
        self._device, self._batch, self._tokens, self._limit = device, batch, tokens, limit
        self._calls = 0
        self._paused = 0.0
        self._start, self._times = now(device), dict[int, float]()

    def __call__(self, _: object, scores: Tensor) -> Tensor:
        self._calls += 1
        if self._calls in (1, 1 + STEPS, self._tokens):
            self._times[self._calls - 1] = now(self._device) - self._paused
        elif self._limit is not None and self._calls % 8 == 0:
            # Memory bandwidth drifts by the second, so the limit is taken between the steps.
            self._paused += self._limit.sample()
        return scores

    def speed(self, steps: int) -> float:
        """Returns the tokens a second over the first `STEPS` steps, or over all of them."""
        return self._batch * steps / (self._times[steps] - self._times[0])

    def figures(self) -> dict[str, float]:
        steps = self._tokens - 1
        return {
            "ttft_s": self._times[0] - self._start,
            "tokens_per_s": self.speed(min(STEPS, steps)),
            "long_tokens_per_s": self.speed(steps),
        }


class PeakMemory:
    """The most memory held from now on, above what is held now. On a CPU it needs Linux."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        gc.collect()
        if self._cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
            # Freed memory that is still resident would hide what is allocated next.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self._base = self._peak()

    def _peak(self) -> int:
        if self._cuda:
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def mib(self) -> float:
        return (self._peak() - self._base) / 2**20
