"""Extends vLLM's scheduler to end a step at each cut, and to free the emptied blocks."""

from functools import partial
from typing import Any

from prometheus_client import Counter
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from kvsift.eviction.in_place import CutProgress
from kvsift.vllm.cuts import WINDOW_TOKENS, CutPlan
from kvsift.vllm.settings import Settings

_EVICTED = Counter("kvsift_evicted_tokens", "Tokens evicted from each head of a request.")
_FREED = Counter("kvsift_freed_blocks", "Blocks that cuts have given back to the pool.")


class _Cutting(Scheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self._settings = Settings(**vllm_config.additional_config["kvsift"])
        # These are keyed by request id, and hold only the requests that will be cut.
        self._plans: dict[str, CutPlan] = {}
        self._progress: dict[str, CutProgress] = {}
        self._shareable_tokens: dict[str, int] = {}
        self._open_windows: dict[str, int] = {}
        coordinator = self.kv_cache_manager.coordinator
        (self._manager,) = coordinator.single_type_managers
        coordinator.cache_blocks = partial(self._publish, coordinator.cache_blocks)

    def add_request(self, request: Any) -> None:
        if not request.resumable:  # A prompt that is still arriving has no length to plan by.
            self._plan(request)
        super().add_request(request)

    def _plan(self, request: Any) -> None:
        request_id, prompt_length = request.request_id, request.num_prompt_tokens
        max_length = min(prompt_length + request.max_tokens, self.max_model_len)
        settings = self._settings.overridden(request.sampling_params.extra_args)
        plan = CutPlan(settings, prompt_length, max_length, self._manager.block_size)
        if (first := next(plan.cuts(), None)) is None:
            return
        self._plans[request_id], self._progress[request_id] = plan, plan.start()
        self._shareable_tokens[request_id] = first.evicted
        # A prefix-cache hit must stop before any block that the cut rewrites or query it needs.
        hit = 0 if plan.policy.needs else min(first.evicted, first.window.start, first.length - 1)
        request.prefix_cache_hit_limit = request.get_max_cache_hit_length(hit)

    def _publish(self, cache_blocks: Any, request: Any, tokens: int) -> None:
        """Prefix-caches only the blocks that the first cut frees, since no cut rewrites those."""
        cache_blocks(request, min(tokens, self._shareable_tokens.get(request.request_id, tokens)))

    def _reserve_prefill_lookahead(self, request: Any, computed: int, new: int) -> int:
        """Returns how many tokens the request computes in this step. vLLM asks this last."""
        new = super()._reserve_prefill_lookahead(request, computed, new)
        progress = self._progress.get(request.request_id)
        if progress is None or (cut := progress.due) is None:
            return new
        if cut.window and computed <= cut.window.start < computed + new:
            self._open_windows.pop(request.request_id, None)
            if sum(self._open_windows.values()) >= WINDOW_TOKENS:
                return cut.window.start - computed  # The workers have no room for its queries yet.
            self._open_windows[request.request_id] = len(cut.window)
        return min(new, cut.length - computed)

    def _update_after_schedule(self, output: Any) -> None:
        super()._update_after_schedule(output)
        for data in output.scheduled_new_reqs:
            data.kvsift_plan = self._plans.get(data.req_id)
        for request_id in output.num_scheduled_tokens.keys() & self._progress.keys():
            progress = self._progress[request_id]
            if (
                progress.due
                and self.requests[request_id].num_computed_tokens == progress.due.length
            ):
                # A worker makes the cut before it begins any step that could reuse these blocks.
                start, stop, size = (
                    progress.last.evicted,
                    progress.due.evicted,
                    self._manager.block_size,
                )
                self._manager._remove_blocks_in_range(request_id, start // size, stop // size)
                _EVICTED.inc(stop - start)
                _FREED.inc((stop - start) // size)
                progress.advance()
        self._open_windows = {
            request_id: tokens
            for request_id, tokens in self._open_windows.items()
            if self._is_in_window(request_id)
        }

    def _is_in_window(self, request_id: str) -> bool:
        cut = self._progress[request_id].due
        return cut is not None and self.requests[request_id].num_computed_tokens > cut.window.start

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if plan := self._plans.get(request.request_id):
            self._progress[request.request_id] = plan.start()

    def _free_blocks(self, request: Any) -> None:
        super()._free_blocks(request)
        for by_id in self._plans, self._progress, self._shareable_tokens, self._open_windows:
            by_id.pop(request.request_id, None)


class _AsyncCutting(_Cutting, AsyncScheduler):  # type: ignore[misc]
    pass


def scheduler(vllm_config: Any, **options: Any) -> Any:
    kind = _AsyncCutting if vllm_config.scheduler_config.async_scheduling else _Cutting
    return kind(vllm_config, **options)
