"""One decode step: eager, with compiled layers, or replayed from a graph."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.metadata import AttentionMetadata
from kvsift.attention.params import AttentionParams
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import WarmUp
from kvsift.engine.sequence import PagedSequence
from kvsift.errors import KvsiftError
from kvsift.models.pass_through import PassThrough
from kvsift.models.runner import ModelRunner, Output, Prepared
from kvsift.native.layers import MOST_ROWS
from kvsift.paged.compiled_layers import CompiledLayers, CompileError, activity, why_not_compiled
from kvsift.paged.graphs import Graphs


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    compile: bool = False
    cuda_graphs: bool = True


DEFAULT_DECODING = DecodeOptions()


def bucket_of(rows: int) -> int:
    """A batch is padded to one of few sizes, each of which is compiled or captured once."""
    return 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16


class Decoder:
    def __init__(self, runner: ModelRunner, options: DecodeOptions, warmup: WarmUp) -> None:
        self._runner, self._options, self._warmup = runner, options, warmup
        self.compiled = options.compile
        if self.compiled and (
            reason := runner.wiring.why_not_plain or why_not_compiled(runner.model)
        ):
            self._stop_compiling(reason)

    @property
    def needs_warm_up(self) -> bool:
        graphs = self._options.cuda_graphs and self._runner.wiring.why_eager is None
        return self.compiled or (graphs and self._runner.device.type == "cuda")

    def warm_up(self, sequence: PagedSequence, rows: int) -> None:
        """The largest first, so that later graphs fit in the memory of earlier ones."""
        token = torch.zeros(1, dtype=torch.long)
        for bucket in sorted({bucket_of(count) for count in range(1, rows + 1)}, reverse=True):
            self.step([sequence], token, least_rows=bucket)

    def step(
        self,
        sequences: list[PagedSequence],
        tokens: Tensor,
        hidden_states: bool = False,
        least_rows: int = 0,
        cache: PassThrough | None = None,
    ) -> Output:
        """tokens is [rows]. Each sequence has room for its token, and is not told of it."""
        prepared, device = self._runner.refresh(), self._runner.device
        tokens, rows = tokens.to(device), len(sequences)
        # A graph runs no Python, so it would skip a user's hooks and give no hidden states.
        plain = hidden_states or (tokens.is_cpu and max(rows, least_rows) > MOST_ROWS)
        if self.needs_warm_up and not (plain or prepared.state.has_user_hooks()):
            bucket = bucket_of(max(rows, least_rows))
            try:
                logits = self._replayed(prepared, sequences, tokens, bucket)
                if logits is None:
                    logits = self._with_compiled_layers(prepared, sequences, tokens, bucket)
            except CompileError as error:
                self._stop_compiling(str(error))
                return self.step(sequences, tokens)
            if logits is not None:
                return Output(logits[:rows])
        caches, inputs = [own.kv for own in sequences], to_device(_inputs(sequences, rows), device)
        return self._forward(prepared, caches, tokens, inputs, None, hidden_states, cache)

    def _replayed(
        self, prepared: Prepared, sequences: list[PagedSequence], tokens: Tensor, bucket: int
    ) -> Tensor | None:
        runner, caches = self._runner, [own.kv for own in sequences]
        backend, formats = backend_for(runner.device), [own.pool.format for own in caches[0].tables]
        dtype = runner.autocast or runner.model.get_input_embeddings().weight.dtype

        def can_capture() -> bool:
            return all(backend.can_capture(format, dtype) for format in formats)

        if not ((self._options.cuda_graphs or tokens.is_cpu) and can_capture()):
            return None
        if "graphs" not in prepared.derived:
            prepared.derived["graphs"] = Graphs(runner.model, runner.device)
        graphs: Graphs = prepared.derived["graphs"]
        if not graphs.usable:
            return None
        inputs, key = _inputs(sequences, bucket), (bucket, self.compiled, dtype, *formats)
        if key not in graphs.steps:
            eager = partial(self._forward, prepared, caches)
            layers = self._compiled_layers(prepared) if self.compiled and tokens.is_cuda else None
            with self._timed(always=True):
                graphs.capture(
                    key, can_capture, eager, partial(eager, layers=layers), tokens, inputs
                )
        return graphs.steps[key](tokens, inputs) if key in graphs.steps else None

    def _with_compiled_layers(
        self, prepared: Prepared, sequences: list[PagedSequence], tokens: Tensor, bucket: int
    ) -> Tensor | None:
        if not self.compiled:
            return None
        layers = self._compiled_layers(prepared)
        # Rather than compile in the middle of an answer as rows leave, pad to a size that is ready.
        ready = [size for size in layers.sizes if size >= bucket]
        if ready and sequences[0].kv.decoded:
            bucket = min(ready)
        inputs = to_device(_inputs(sequences, bucket), tokens.device)
        caches, padded = [own.kv for own in sequences], F.pad(tokens, (0, bucket - len(tokens)))
        with self._timed():
            return self._forward(prepared, caches, padded, inputs, layers).logits

    def _compiled_layers(self, prepared: Prepared) -> CompiledLayers:
        key = "compiled layers", self._runner.autocast
        if key not in prepared.derived:
            prepared.derived[key] = CompiledLayers(self._runner.model)
        return prepared.derived[key]

    def _forward(
        self,
        prepared: Prepared,
        caches: list[PagedKV],
        tokens: Tensor,
        inputs: Tensor,
        layers: CompiledLayers | None = None,
        hidden_states: bool = False,
        cache: PassThrough | None = None,
    ) -> Output:
        metadata = AttentionMetadata(caches, inputs[:-1])

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            if query.device != (held_on := metadata.format(layer).device):
                raise KvsiftError(
                    f"This cache is on {held_on}, and the model has since moved to {query.device}."
                )
            return backend_for(held_on).decode(query, key, value, params, metadata, layer)

        with self._runner.applying(layers.for_rows(len(tokens)) if layers else prepared.decode):
            return self._runner.forward(
                attend, tokens[:, None], inputs[-1:].T, 1, hidden_states, cache
            )

    @contextmanager
    def _timed(self, always: bool = False) -> Iterator[None]:
        started, graphs_before = time.perf_counter(), activity.graphs_built
        try:
            yield
        finally:
            if always or activity.graphs_built > graphs_before:
                self._warmup.seconds += time.perf_counter() - started
                self._warmup.steps += 1

    def _stop_compiling(self, reason: str) -> None:
        self.compiled = False
        warnings.warn(
            f"Cannot compile this model, so it decodes uncompiled: {reason}", stacklevel=2
        )


def _inputs(sequences: list[PagedSequence], rows: int) -> Ints:
    """[2 + layers, rows]: the attention metadata, then the positions that the model is given."""
    metadata = AttentionMetadata.describe([own.kv for own in sequences], rows)
    positions = metadata[0].copy()
    positions[: len(sequences)] -= [own.shift for own in sequences]
    return np.vstack([metadata, positions])
