"""vLLM's worker, which shows attention only the blocks that a request still holds.

Positions and slots stay as vLLM counts them. Cuts come between forward passes, so a decode step is
the same work whether or not a cut is near, and replays vLLM's own CUDA graph.
"""

import dataclasses
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform

from kvsift.cache.transfer import to_device
from kvsift.vllm.internals.layers import attention_layers, described
from kvsift.vllm.internals.refusals import refusal, require_supported
from kvsift.vllm.tracked import PagedLayer, Tracked

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Base
else:
    from vllm.v1.worker.gpu_worker import Worker as Base


class _Row(NamedTuple):
    """A request whose tokens in this step bear on its next cut."""

    request: Tracked
    table: Tensor  # [blocks], as vLLM numbers them
    tokens: range
    """Among the step's."""
    stop: int
    """The request's length after it."""

    @property
    def window(self) -> slice:
        wanted = self.request.wanted_of(self.stop - len(self.tokens), self.stop)
        return slice(self.tokens.stop - wanted, self.tokens.stop)


class Cutter:
    layers: list[PagedLayer]
    """Once the cache is allocated."""

    def __init__(self, runner: Any) -> None:
        self._runner, self.modules = runner, attention_layers(runner.vllm_config)
        self.requests: dict[str, Tracked] = {}
        self._decoding: list[_Row] = []
        self._prefilling: list[_Row] = []
        self._windows: dict[int, list[Tensor]] = defaultdict(list)
        # Graphs read and write these where they lie.
        first, rows = self.modules[0], runner.max_num_reqs
        shape = rows, len(self.modules), first.num_heads, first.head_size
        self._queries = torch.zeros(shape, dtype=runner.model_config.dtype, device=runner.device)
        self._lengths = torch.zeros_like(runner.input_buffers.seq_lens)
        state = runner.model_state
        state.prepare_attn = partial(self._prepare, state.prepare_attn)
        for index, layer in enumerate(self.modules):
            layer.impl.forward = partial(self._attend, index, layer.impl.forward)

    def admit(self, output: Any) -> None:
        for name in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
            self.requests.pop(name, None)
        for data in output.scheduled_new_reqs:
            self.requests.pop(data.req_id, None)
            if plan := getattr(data, "kvsift_plan", None):
                self.requests[data.req_id] = Tracked(plan, self.layers)

    def after_step(self) -> None:
        rows = self._prefilling + self._decoding
        for at, row in enumerate(self._prefilling):
            row.request.remember(torch.stack(self._windows.pop(at), dim=1))
        for row in self._decoding:
            row.request.remember(self._queries[row.window].clone())
            for layer in range(len(self.layers) if row.request.sums_queries else 0):
                queries = self._queries[row.tokens.start : row.tokens.stop, layer]
                row.request.add_up(layer, queries, row.stop, row.table)
        self._prefilling, self._decoding = [], []
        for row in rows:
            if row.request.due and row.request.due.at == row.stop:
                row.request.cut(row.table)

    def _prepare(self, own: Any, batch: Any, mode: Any, tables: Any, *args: Any, **kw: Any) -> Any:
        count, block = batch.num_reqs, self._runner.cache_config.block_size
        evicted = np.zeros(len(batch.seq_lens), dtype=np.int32)
        bounds = batch.seq_lens_cpu_upper_bound
        for at, (name, stop) in enumerate(zip(batch.req_ids, bounds.tolist(), strict=False)):
            if request := self.requests.get(name):
                evicted[at] = request.evicted
                self._watch(request, batch, at, stop)
        lengths = self._lengths[: len(evicted)].copy_(batch.seq_lens)
        if evicted.any():
            bounds = bounds - torch.from_numpy(evicted[: len(bounds)])
            lengths -= (skipped := to_device(evicted, lengths.device, torch.int32))
            table, width = tables[0][:count], -(-int(bounds.max()) // block)
            columns = torch.arange(width, device=table.device) + skipped[:count, None] // block
            table[:, :width] = table.gather(1, columns.clamp_(max=table.shape[1] - 1))
        batch = dataclasses.replace(batch, seq_lens=lengths, seq_lens_cpu_upper_bound=bounds)
        return own(batch, mode, tables, *args, **kw)

    def _watch(self, request: Tracked, batch: Any, at: int, stop: int) -> None:
        is_due = request.due is not None and request.due.at == stop
        if not (is_due or request.sums_queries or request.wanted_of(stop - 1, stop)):
            return
        tokens = range(*batch.query_start_loc_np[at : at + 2].tolist())
        table = self._runner.block_tables.block_tables[0].gpu[int(batch.idx_mapping_np[at])]
        rows = self._decoding if tokens.stop <= len(self._queries) else self._prefilling
        rows.append(_Row(request, table, tokens, stop))

    def _attend(
        self, index: int, own: Any, layer: Any, query: Tensor, *args: Any, **kw: Any
    ) -> Any:
        """query is [tokens, query heads, dim]. A graph of a decode step records the one copy."""
        output, rows = own(layer, query, *args, **kw), len(self._queries)
        self._queries[: len(query), index].copy_(query[:rows])
        for at, row in enumerate(self._prefilling):
            self._windows[at].append(query[row.window].clone())
            if row.request.sums_queries:
                queries = query[row.tokens.start : row.tokens.stop]
                row.request.add_up(index, queries, row.stop, row.table)
        return output


class Worker(Base):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        require_supported(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._cutter = Cutter(self.model_runner)

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        with torch.inference_mode():
            layers = self._cutter.layers = described(self.model_runner, self._cutter.modules)
        if any(own.spec.rope is None for own in layers):
            raise refusal("positions that are not a rotation by fixed frequencies")
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._cutter.admit(scheduler_output)
        output = super().execute_model(scheduler_output)
        with torch.inference_mode():
            self._cutter.after_step()
        return output
