"""The compiled decode step: when it is possible, its CUDA graph, and what warming it up costs."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.cache.manager import RUNWAY_STEPS, Runway
from kvsift.engine.compiled_layers import activity
from kvsift.engine.cuda_graph import CapturedStep
from kvsift.errors import first_line
from kvsift.models.tuning import decoder_layers

# The first step of a runway costs a few: torch checks its guards, and CUDA captures a graph.
_COMPILED_RUNWAY_STEPS = 128
_CAPTURED = "captured step"


def _obstacle(model: nn.Module) -> str | None:
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable:
        return f"{type(quantizer).__name__} does not compile"
    layers = decoder_layers(model)
    if not layers:
        return "its decoder layers were not found"
    if any(hasattr(layer, "_hf_hook") for layer in layers):
        return "it is offloaded or spread over several devices"
    return None


class Compiler:
    """Runs steps compiled for as long as that works."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.working = True
        self.warmup_s = 0.0
        self.warmup_steps = 0
        self._captures = device.type == "cuda"
        if reason := _obstacle(model):
            self._give_up(reason)

    @property
    def runway_steps(self) -> int:
        return _COMPILED_RUNWAY_STEPS if self.working else RUNWAY_STEPS

    def step(self, run: Callable[[Tensor], Any], runway: Runway, tokens: Tensor) -> Any:
        """Returns what `run` does, or None if it cannot be compiled."""
        if captured := runway.replays.get(_CAPTURED):
            return captured(tokens)
        started, graphs_before = time.perf_counter(), activity.graphs_built
        try:
            output = run(tokens)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            self._give_up(first_line(getattr(error, "inner_exception", error)))
            self.warmup_s += time.perf_counter() - started
            return None
        if activity.graphs_built > graphs_before:
            self.warmup_s += time.perf_counter() - started
            self.warmup_steps += 1
        if self._captures:
            try:
                runway.replays[_CAPTURED] = CapturedStep(run, tokens)
            except RuntimeError as error:
                self._captures = False
                _warn(f"Decoding is compiled, but without CUDA graphs: {first_line(error)}")
        return output

    def _give_up(self, reason: str) -> None:
        self.working = False
        _warn(f"Cannot compile this model, so it decodes uncompiled: {reason}")


_warn = partial(warnings.warn, stacklevel=2)
