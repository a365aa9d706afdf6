"""Captures a whole decode step for each bucket of batch sizes: a CUDA graph, or a tape on a CPU.

A graph reads the batch from two fixed buffers: tokens, and positions with block table addresses.
So sequences join, leave, grow and are evicted from without a new capture.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.cache.ranges import Ints
from kvsift.cache.transfer import staged
from kvsift.errors import first_line
from kvsift.models.runner import Output
from kvsift.models.support import Context
from kvsift.native.tape import Tape
from kvsift.paged.host_waits import host_waits

Forward = Callable[[], Output]
"""A decode step over fixed buffers. Running it twice is harmless."""


class CapturedStep(NamedTuple):
    replay: Callable[[], Tensor]
    tokens: Tensor  # [rows]
    inputs: Tensor  # [2 + layers, rows]

    def __call__(self, tokens: Tensor, inputs: Ints) -> Tensor:
        self.tokens[: len(tokens)].copy_(tokens)
        self.inputs.copy_(staged(inputs, tokens.device), non_blocking=True)
        # The logits are copied, since the next replay of any graph may overwrite them.
        return self.replay()[: len(tokens)].clone()


class CudaRecorder:
    """Captures CUDA graphs. They share one memory pool, since they never run at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, callers_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers_stream)
        # `torch.cuda.graph` is not used, since it leaves its stream current if the capture fails.
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                run()  # Libraries initialise themselves for each new stream.
                self._stream.synchronize()
                # torch may free a stream's cuBLAS workspace while a graph still uses it (pytorch
                # issue 193402). Once cleared, it is allocated again during the capture, and so in
                # the graphs' pool, whose memory lasts as long as they do.
                torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001
                torch.cuda.empty_cache()  # The allocator cannot release memory during a capture.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    graph.capture_end()
        finally:
            # It is cleared again, so that no eager call uses the workspace in the graphs' pool.
            torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001
            callers_stream.wait_stream(self._stream)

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
    """The captured decode steps of one model."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.steps: dict[object, CapturedStep] = {}
        self._device, self._warned = device, set[str]()
        self.why_unusable = _why_unusable(model, device)
        self.failed_rows = math.inf
        """The smallest batch size whose capture failed. Neither it nor a larger one is tried."""
        self._recorder: CudaRecorder | TapeRecorder | None = None

    def capture(
        self, rows: int, can_capture: Callable[[], bool], eager: Forward, forward: Forward
    ) -> Callable[[], Tensor] | None:
        """Returns the replay of `forward`, if possible. `eager` is the same step, uncompiled."""
        try:
            # These calls compile the layers, and build and check every kernel that the step uses.
            forward()
            eager()
            if not can_capture():
                return None
            # A wait would fail the capture, which can leave torch's allocator in a bad state.
            with host_waits() as waits:
                eager()
        except torch.OutOfMemoryError as error:
            self._fail(rows, first_line(error))
            return None
        if waits:
            self._fail(rows, f"the model waits for the GPU in {waits[0]}")
            return None
        if self._recorder is None:
            self._recorder = CudaRecorder(self._device) if is_cuda(self._device) else TapeRecorder()
        try:
            # Autocast's cache of cast weights would be freed while the graph still reads it.
            with _no_autocast_cache(self._device.type):
                return self._recorder.record(lambda: forward().logits)
        except RuntimeError as error:
            # What the failed capture allocated is freed only with the whole pool, so the other
            # graphs are dropped too. The smaller ones are captured again when they are next needed.
            self.steps, self._recorder = {}, None
            self._fail(rows, first_line(error))
            return None

    def warn_once(self, reason: str) -> None:
        # A CPU needs no warning, since it falls back to compiled layers.
        if is_cuda(self._device) and reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"Decoding without CUDA graphs, which is slower: {reason}", stacklevel=2)

    def _fail(self, rows: int, reason: str) -> None:
        if self.failed_rows == math.inf:
            smaller = " (smaller batches are still tried)" if rows > 1 else ""
            self.warn_once(f"at batch size {rows}{smaller}, {reason}")
        self.failed_rows = rows


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _why_unusable(model: Any, device: torch.device) -> str | None:
    if device.type not in ("cuda", "cpu"):
        return f"the model is on {device.type}"
    has_hooks = any(hasattr(module, "_hf_hook") for module in model.modules())
    if has_hooks or any(parameter.device != device for parameter in model.parameters()):
        return "the model is offloaded or spread over several devices"
    context = Context.of(model.config)
    if context.has_varying_rope:
        return "the model's rotary embedding changes with the length"
    return None


def _no_autocast_cache(kind: str) -> torch.autocast:
    enabled, dtype = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    torch.clear_autocast_cache()
    return torch.autocast(kind, dtype, enabled, cache_enabled=False)
