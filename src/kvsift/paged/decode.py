"""Runs one decode step: eagerly, with compiled layers, or replayed from a graph."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.backend import TORCH
from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionMetadata, AttentionParams, DecodeCall
from kvsift.cache.ranges import Ints
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import DecodeOptions, WarmUp
from kvsift.errors import KvsiftError
from kvsift.models.pass_through import PassThrough
from kvsift.models.runner import ModelRunner, Output
from kvsift.models.running import Patches
from kvsift.native.layers import MOST_ROWS
from kvsift.paged.compiled_layers import CompiledLayers, CompileError, activity, why_not_compiled
from kvsift.paged.graphs import CapturedStep, Graphs, is_cuda
from kvsift.paged.sequence import PagedSequence

Batch = list[PagedSequence]


def bucket_of(rows: int) -> int:
    """Returns the size that a batch is padded to. Each such size is compiled or captured once."""
    return 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16


class Decoder:
    def __init__(self, runner: ModelRunner, options: DecodeOptions, warmup: WarmUp) -> None:
        self._runner, self._options, self._warmup = runner, options, warmup
        self.compiled = options.compile
        reason = self.compiled and (runner.wiring.why_not_plain or why_not_compiled(runner.model))
        if reason:
            self._stop_compiling(reason)

    @property
    def needs_warm_up(self) -> bool:
        return self.compiled or (self._wants_cuda_graphs and self._runner.wiring.why_eager is None)

    @property
    def _wants_cuda_graphs(self) -> bool:
        return self._options.cuda_graphs and is_cuda(self._runner.device)

    def warm_up(self, sequence: PagedSequence, rows: int) -> None:
        """Prepares every bucket up to `rows`, largest first so that the rest reuse its memory."""
        for bucket in sorted({bucket_of(count) for count in range(1, rows + 1)}, reverse=True):
            self.step([sequence], torch.zeros(bucket, dtype=torch.long), False, None)

    def step(
        self, batch: Batch, tokens: Tensor, hidden_states: bool, cache: PassThrough | None
    ) -> Output:
        """Decodes a token for each sequence. Any further tokens only pad the batch.

        The caller reserves the tokens' slots, and advances the sequences.
        """
        patches, device = self._runner.refresh().decode, self._runner.device
        tokens, rows, bucket = tokens.to(device), len(batch), bucket_of(len(tokens))
        if self._may_skip_python(hidden_states, bucket):
            try:
                logits = self._replayed(batch, tokens, bucket)
                if logits is None and self.compiled:
                    logits = self._with_compiled_layers(batch, tokens, bucket)
            except CompileError as error:
                self._stop_compiling(str(error))
                return self.step(batch, tokens, hidden_states, cache)
            if logits is not None:
                return Output(logits[:rows])
        buffers = tokens[:rows], to_device(_inputs(batch, rows), device)
        return self._forward(patches, batch, *buffers, hidden_states=hidden_states, cache=cache)

    def _may_skip_python(self, hidden_states: bool, bucket: int) -> bool:
        """Returns whether this step may use a graph or compiled layers."""
        if not (self.compiled or self._wants_cuda_graphs):
            return False
        reason = self._runner.wiring.why_eager
        if hidden_states:
            reason = reason or "hidden states were asked for"
        elif self._runner.prepared.state.has_user_hooks():
            reason = reason or "a module has a forward hook"
        if reason and self._wants_cuda_graphs:
            self._graphs().warn_once(reason)
        return not reason and (bucket <= MOST_ROWS or self._runner.device.type != "cpu")

    def _replayed(self, batch: Batch, tokens: Tensor, bucket: int) -> Tensor | None:
        """Returns the logits from the bucket's graph, or None if it can have none."""
        if not (self._options.cuda_graphs or tokens.is_cpu):
            return None
        runner, backend, graphs = self._runner, backend_for(tokens.device), self._graphs()
        formats = [table.pool.format for table in batch[0].kv.tables]
        dtype = runner.autocast or runner.model.get_input_embeddings().weight.dtype

        def can_capture() -> bool:
            return all(backend.can_capture(format, dtype) for format in formats)

        if graphs.why_unusable or backend is TORCH:
            graphs.warn_once(graphs.why_unusable or "they need Triton, and a GPU from Ampere on")
            return None
        if bucket >= graphs.failed_rows or not can_capture():  # Both have warned already.
            return None
        if (key := (bucket, self.compiled, dtype, *formats)) not in graphs.steps:
            buffers = _padded(batch, tokens, bucket)
            eager = forward = partial(self._forward, runner.prepared.decode, batch, *buffers)
            if self.compiled and tokens.is_cuda:
                forward = partial(self._forward, self._layers().for_rows(bucket), batch, *buffers)
            with self._timed(always=True):
                if not (replay := graphs.capture(bucket, can_capture, eager, forward)):
                    return None
            graphs.steps[key] = CapturedStep(replay, *buffers)
        return graphs.steps[key](tokens, _inputs(batch, bucket))

    def _with_compiled_layers(self, batch: Batch, tokens: Tensor, rows: int) -> Tensor:
        layers = self._layers()
        # As rows leave, pad to a size that is already compiled, so that no answer stalls midway.
        if batch[0].kv.decoded:
            rows = min((size for size in layers.sizes if size >= rows), default=rows)
        with self._timed():
            return self._forward(layers.for_rows(rows), batch, *_padded(batch, tokens, rows)).logits

    def _graphs(self) -> Graphs:
        if "graphs" not in (derived := self._runner.prepared.derived):
            derived["graphs"] = Graphs(self._runner.model, self._runner.device)
        return derived["graphs"]

    def _layers(self) -> CompiledLayers:
        derived, key = self._runner.prepared.derived, ("compiled layers", self._runner.autocast)
        if key not in derived:
            derived[key] = CompiledLayers(self._runner.model)
        return derived[key]

    def _forward(
        self, patches: Patches, batch: Batch, tokens: Tensor, inputs: Tensor, **options: Any
    ) -> Output:
        metadata = AttentionMetadata([sequence.kv for sequence in batch], inputs[:-1])

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
        ) -> Tensor:
            if query.device != (device := metadata.format(layer).device):
                raise KvsiftError(
                    f"This cache is on {device}, and the model has since moved to {query.device}."
                )
            call = DecodeCall(query, key, value, params, metadata, layer)
            return backend_for(device).decode(call)

        with self._runner.applying(patches):
            return self._runner.forward(attend, tokens[:, None], inputs[-1:].T, **options)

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
        message = f"Cannot compile this model, so it decodes uncompiled: {reason}"
        warnings.warn(message, stacklevel=2)


def _inputs(batch: Batch, rows: int) -> Ints:
    """Returns [2 + layers, rows]: the attention metadata, then the model's position ids."""
    metadata = AttentionMetadata.describe([sequence.kv for sequence in batch], rows)
    positions = metadata[0].copy()
    positions[: len(batch)] -= [sequence.shift for sequence in batch]
    return np.vstack([metadata, positions])


def _padded(batch: Batch, tokens: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    return F.pad(tokens, (0, rows - len(tokens))), to_device(_inputs(batch, rows), tokens.device)
