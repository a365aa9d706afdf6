"""A whole decode step, captured once for each bucket of batch sizes: a CUDA graph, or a CPU's tape.

A graph reads the batch from two fixed buffers: the tokens, and the addresses of the block tables.
So sequences join, leave, grow and are evicted from without a new capture.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.cache.ranges import Ints
from kvsift.cache.transfer import staged, to_device
from kvsift.errors import first_line
from kvsift.models.runner import Output
from kvsift.models.support import Context
from kvsift.native.tape import Tape
from kvsift.paged.host_waits import host_waits

Forward = Callable[[Tensor, Tensor], Output]
"""Takes [rows] tokens and the [2 + layers, rows] inputs. Running it twice is harmless."""


class CapturedStep:
    def __init__(self, replay: Callable[[], Tensor], tokens: Tensor, inputs: Tensor) -> None:
        self._replay, self._tokens, self._inputs = replay, tokens, inputs

    def __call__(self, tokens: Tensor, inputs: Ints) -> Tensor:
        self._tokens[: len(tokens)].copy_(tokens)
        self._inputs.copy_(staged(inputs, tokens.device), non_blocking=True)
        # A copy, since the next replay of any graph may write over these.
        return self._replay()[: len(tokens)].clone()


class CudaRecorder:
    """Its graphs share one memory pool, since they never run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, callers = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        # Not `torch.cuda.graph`, which leaves its stream current if the capture fails.
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                run()  # Libraries allocate their workspace for each new stream.
                self._stream.synchronize()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    graph.capture_end()
        finally:
            callers.wait_stream(self._stream)

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


class TapeRecorder:
    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        tape = Tape()
        output = tape.record(run)
        expected = output.clone()

        def replay() -> Tensor:
            tape.replay()
            return output

        if not torch.equal(replay(), expected):
            raise RuntimeError("its replay gives other logits")
        return replay


class Graphs:
    """One model's captured steps."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.steps: dict[object, CapturedStep] = {}
        context = Context.of(model.config)
        self.usable = (
            device.type in ("cuda", "cpu")
            # Offloading and a choice of rotation are decided in Python at each step.
            and not any(hasattr(module, "_hf_hook") for module in model.modules())
            and not (context.rope_switch or context.rope_stretch)
            and all(parameter.device == device for parameter in model.parameters())
        )
        self._device, self._checked = device, False

    @cached_property
    def _recorder(self) -> CudaRecorder | TapeRecorder:
        return CudaRecorder(self._device) if self._device.type == "cuda" else TapeRecorder()

    def capture(
        self,
        key: object,
        can_capture: Callable[[], bool],
        eager: Forward,
        forward: Forward,
        tokens: Tensor,
        inputs: Ints,
    ) -> None:
        """Add `forward` to `steps`, if it can be captured. `eager` is the same, uncompiled."""
        buffers = F.pad(tokens, (0, inputs.shape[1] - len(tokens))), to_device(inputs, self._device)
        # These compile the layers, and build and check every kernel that either will use.
        forward(*buffers)
        eager(*buffers)
        if not can_capture():
            return
        if not self._checked:
            # A failed capture can leave torch's allocator and generators in a bad state.
            with host_waits() as waits:
                eager(*buffers)
            if waits:
                return self._give_up(f"the model waits for the GPU in {waits[0]}")
            self._checked = True
        try:
            # Autocast's cache of cast weights would be freed while the graph still reads it.
            with _no_autocast_cache(self._device):
                replay = self._recorder.record(lambda: forward(*buffers).logits)
        except RuntimeError as error:
            return self._give_up(first_line(error))
        self.steps[key] = CapturedStep(replay, *buffers)

    def _give_up(self, reason: str) -> None:
        self.usable = False
        if self._device.type == "cuda":  # A CPU goes on to compile the layers.
            warnings.warn(f"Decoding without CUDA graphs, which is slower: {reason}", stacklevel=2)


def _no_autocast_cache(device: torch.device) -> torch.autocast:
    kind = device.type
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.clear_autocast_cache()
    return torch.autocast(kind, dtype, enabled, cache_enabled=False)
