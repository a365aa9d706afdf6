"""Extends vLLM's worker to make cuts, and to show attention only the blocks that are still held.

Positions and slots stay as vLLM counts them. Cuts come between forward passes, so a decode step is
the same work whether or not a cut is near, and replays vLLM's CUDA graph.
"""

import dataclasses
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.platforms import current_platform

from kvsift.cache.transfer import to_device
from kvsift.eviction.in_place import CacheShape, CutProgress, InPlaceCutter, Span
from kvsift.vllm.cuts import BlockCache, CutMemory
from kvsift.vllm.internals.layers import attention_layers, attention_params, layer_specs
from kvsift.vllm.internals.refusals import require_supported
from kvsift.vllm.settings import Settings, scorer_of

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Base
else:
    from vllm.v1.worker.gpu_worker import Worker as Base


class RunnerHooks:
    """Connects vLLM's model runner to an `InPlaceCutter`."""

    cutter: InPlaceCutter

    def __init__(self, runner: Any) -> None:
        self._runner, self.layers = runner, attention_layers(runner.vllm_config)
        self._requests: dict[str, CutProgress] = {}
        first, dtype, rows = self.layers[0], runner.model_config.dtype, runner.max_num_reqs
        group, dim = first.num_heads // first.num_kv_heads, first.head_size
        self.shape = CacheShape(len(self.layers), first.num_kv_heads, group, dim, dtype)
        # CUDA graphs hold the addresses of these two buffers.
        sizes = len(self.layers), rows, first.num_heads, first.head_size
        self._queries = torch.zeros(sizes, dtype=dtype, device=runner.device)
        self._lengths = torch.zeros_like(runner.input_buffers.seq_lens)
        self._observes_each_layer = False
        state = runner.model_state
        state.prepare_attn = partial(self._prepare_attention, state.prepare_attn)
        for index, layer in enumerate(self.layers):
            layer.impl.forward = partial(self._attend, index, layer.impl.forward)

    def allocate(self, memory: CutMemory, blocks: int) -> None:
        runner, block_size = self._runner, self._runner.cache_config.block_size
        cache = BlockCache(
            lambda index: self.layers[index].kv_cache,
            lambda: runner.block_tables.block_tables[0].gpu,
            block_size,
            self.shape.dim,
        )
        slots, device = blocks * block_size, runner.device
        self.cutter = InPlaceCutter(cache, self.shape, device, slots, *memory)

    def before_step(self, output: Any) -> None:
        new_ids = (data.req_id for data in output.scheduled_new_reqs)
        for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ()), *new_ids):
            if progress := self._requests.pop(request_id, None):
                self.cutter.forget(progress)
        for data in output.scheduled_new_reqs:
            if plan := getattr(data, "kvsift_plan", None):
                self._requests[data.req_id] = plan.start()

    def after_step(self) -> None:
        if not self._observes_each_layer:
            self.cutter.observe(0, self._queries)
        self._observes_each_layer = False
        self.cutter.end_pass()

    def _prepare_attention(
        self, original: Any, batch: Any, mode: Any, tables: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Shifts each request's block table past its freed blocks, and shortens its length."""
        count, block_size = batch.num_reqs, self._runner.cache_config.block_size
        evicted, spans = np.zeros(len(batch.seq_lens), dtype=np.int32), []
        bounds, starts = batch.seq_lens_cpu_upper_bound, batch.query_start_loc_np.tolist()
        for index, (request_id, length) in enumerate(
            zip(batch.req_ids, bounds.tolist(), strict=False)
        ):
            if progress := self._requests.get(request_id):
                evicted[index], row = progress.last.evicted, int(batch.idx_mapping_np[index])
                spans.append(Span(progress, row, range(*starts[index : index + 2]), length))
        if spans:
            self.cutter.begin_pass(spans)
            # A step too large for the buffer replays no decode graph, so `_attend` runs in it.
            self._observes_each_layer = spans[-1].tokens.stop > self._queries.shape[1]
        lengths = self._lengths[: len(evicted)].copy_(batch.seq_lens)
        if evicted.any():
            bounds = bounds - torch.from_numpy(evicted[: len(bounds)])
            lengths -= (skipped := to_device(evicted, lengths.device, torch.int32))
            table, width = tables[0][:count], -(-int(bounds.max()) // block_size)
            columns = torch.arange(width, device=table.device) + skipped[:count, None] // block_size
            table[:, :width] = table.gather(1, columns.clamp_(max=table.shape[1] - 1))
        batch = dataclasses.replace(batch, seq_lens=lengths, seq_lens_cpu_upper_bound=bounds)
        return original(batch, mode, tables, *args, **kwargs)

    def _attend(
        self, index: int, original: Any, layer: Any, query: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Attends, and records the [tokens, query heads, dim] queries."""
        output = original(layer, query, *args, **kwargs)
        if self._observes_each_layer:
            self.cutter.observe(index, query[None])
        else:  # A CUDA graph replays this copy.
            self._queries[index, : len(query)].copy_(query[: self._queries.shape[1]])
        return output


class Worker(Base):  # type: ignore[misc]
    """Holds the memory for cuts while vLLM sizes its KV cache, so that vLLM leaves it free.

    Merely reporting fewer blocks would not do. With the extensible KV cache, vLLM also caps torch's
    allocator at what it holds after warm-up, plus vLLM's own headroom.
    """

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        require_supported(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        runner = self.model_runner
        self._hooks = RunnerHooks(runner)
        shape, settings = (
            self._hooks.shape,
            Settings(**self.vllm_config.additional_config["kvsift"]),
        )
        scorer = scorer_of(settings.policy or "full")
        self._memory = CutMemory.of(shape, scorer, runner.max_model_len, runner.max_num_reqs)
        self._placeholder = torch.empty(
            self._memory.reserved, dtype=torch.uint8, device=runner.device
        )

    def determine_available_memory(self) -> int:
        available = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes is not None:
            return available
        return self._memory.left_for_cache(self._hooks.shape, available)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._hooks.allocate(self._memory, kv_cache_config.num_blocks)
        super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        times, hooks = super().compile_or_warm_up_model(), self._hooks
        del self._placeholder
        with torch.inference_mode():
            hooks.cutter.specs = layer_specs(self.model_runner, hooks.layers)
        hooks.cutter.params = list(map(attention_params, hooks.layers))
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        self._hooks.before_step(scheduler_output)
        output = super().execute_model(scheduler_output)
        with torch.inference_mode():
            self._hooks.after_step()
        return output
