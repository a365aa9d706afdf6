"""A whole decode step as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CapturedStep:
    """Valid for one runway, whose storage and positions keep their addresses."""

    def __init__(self, run: Callable[[Tensor], Any], tokens: Tensor) -> None:
        """`run` has already been called once, so nothing is left to compile or to tune."""
        self._tokens = tokens.clone()
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(tokens.device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run(self._tokens)  # Libraries allocate their workspace for each new stream.
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._output = run(self._tokens)

    def __call__(self, tokens: Tensor) -> Any:
        self._tokens.copy_(tokens)
        self._graph.replay()
        # A copy, since the next replay writes over these.
        return type(self._output)(logits=self._output.logits.clone())
