"""Runs one decode step: eagerly, with compiled layers, or replayed from a graph."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.backend import TORCH, AttentionMetadata
from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import DecodeOptions, WarmUp
from kvsift.errors import KvsiftError
from kvsift.models.pass_through import PassThrough
from kvsift.models.runner import ModelRunner, Output, Prepared
from kvsift.native.layers import MOST_ROWS
from kvsift.paged.compiled_layers import CompiledLayers, CompileError, activity, why_not_compiled
from kvsift.paged.graphs import Graphs, is_cuda
from kvsift.paged.sequence import PagedSequence


def bucket_of(rows: int) -> int:
    """Returns the size that a batch is padded to. Each such size is compiled or captured once."""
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
        return self.compiled or (self._wants_cuda_graphs and self._runner.wiring.why_eager is None)

    @property
    def _wants_cuda_graphs(self) -> bool:
        return self._options.cuda_graphs and is_cuda(self._runner.device)

    def warm_up(self, sequence: PagedSequence, rows: int) -> None:
        """Prepares every bucket up to `rows`, largest first so that the rest reuse its memory."""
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
        """Decodes [rows] tokens. The caller reserves their slots, and advances the sequences."""
        prepared, device = self._runner.refresh(), self._runner.device
        tokens, rows = tokens.to(device), len(sequences)
        bucket = bucket_of(max(rows, least_rows))
        if self._may_skip_python(prepared, hidden_states, bucket):
            try:
                logits = self._replayed(prepared, sequences, tokens, bucket)
                if logits is None:
                    logits = self._with_compiled_layers(prepared, sequences, tokens, bucket)
            except CompileError as error:
                self._stop_compiling(str(error))
                return self.step(sequences, tokens, hidden_states, least_rows, cache)
            if logits is not None:
                return Output(logits[:rows])
        caches = [sequence.kv for sequence in sequences]
        inputs = to_device(_inputs(sequences, rows), device)
        return self._forward(prepared, caches, tokens, inputs, None, hidden_states, cache)

    def _may_skip_python(self, prepared: Prepared, hidden_states: bool, bucket: int) -> bool:
        """Returns whether this step may use a graph or compiled layers."""
        if not (self.compiled or self._wants_cuda_graphs):
            return False
        reason = self._runner.wiring.why_eager
        if hidden_states:
            reason = reason or "hidden states were asked for"
        elif prepared.state.has_user_hooks():
            reason = reason or "a module has a forward hook"
        if reason and self._wants_cuda_graphs:
            self._graphs(prepared).warn_once(reason)
        return not reason and (bucket <= MOST_ROWS or self._runner.device.type != "cpu")

    def _replayed(
        self, prepared: Prepared, sequences: list[PagedSequence], tokens: Tensor, bucket: int
    ) -> Tensor | None:
        """Returns the logits from the bucket's graph, or None if it can have none."""
        if not (self._options.cuda_graphs or tokens.is_cpu):
            return None
        runner, caches = self._runner, [sequence.kv for sequence in sequences]
        backend, graphs = backend_for(runner.device), self._graphs(prepared)
        formats = [table.pool.format for table in caches[0].tables]
        dtype = runner.autocast or runner.model.get_input_embeddings().weight.dtype

        def can_capture() -> bool:
            return all(backend.can_capture(format, dtype) for format in formats)

        if graphs.why_unusable or backend is TORCH:
            graphs.warn_once(graphs.why_unusable or "they need Triton, and a GPU from Ampere on")
            return None
        if bucket >= graphs.failed_rows or not can_capture():  # Either has been warned of.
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
        # As rows leave, pad to a size that is already compiled, so that no answer stalls midway.
        compiled_sizes = [size for size in layers.sizes if size >= bucket]
        if compiled_sizes and sequences[0].kv.decoded:
            bucket = min(compiled_sizes)
        inputs = to_device(_inputs(sequences, bucket), tokens.device)
        caches = [sequence.kv for sequence in sequences]
        padded = F.pad(tokens, (0, bucket - len(tokens)))
        with self._timed():
            return self._forward(prepared, caches, padded, inputs, layers).logits

    def _graphs(self, prepared: Prepared) -> Graphs:
        if "graphs" not in prepared.derived:
            prepared.derived["graphs"] = Graphs(self._runner.model, self._runner.device)
        return prepared.derived["graphs"]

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
            if query.device != (cache_device := metadata.format(layer).device):
                raise KvsiftError(
                    f"This cache is on {cache_device}, and the model has since moved to "
                    f"{query.device}."
                )
            return backend_for(cache_device).decode(query, key, value, params, metadata, layer)

        with self._runner.applying(layers.for_rows(len(tokens)) if layers else prepared.decode):
            return self._runner.forward(
                attend, tokens[:, None], inputs[-1:].T, 1, hidden_states, cache
            )

    @contextmanager
    def _timed(self, always: bool = False) -> Iterator[None]:
        """Counts the block as warm-up if it compiled anything, or if `always`."""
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
    """Returns [2 + layers, rows]: the attention metadata, then the model's position ids."""
    metadata = AttentionMetadata.describe([sequence.kv for sequence in sequences], rows)
    positions = metadata[0].copy()
    positions[: len(sequences)] -= [sequence.shift for sequence in sequences]
    return np.vstack([metadata, positions])
