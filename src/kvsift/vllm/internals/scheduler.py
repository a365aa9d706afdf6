"""vLLM's scheduler, with steps that end at each cut, and the blocks that the cut frees."""

from functools import partial
from typing import Any

from prometheus_client import Counter
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from kvsift.vllm.cuts import CutPlan
from kvsift.vllm.settings import Settings

_EVICTED = Counter("kvsift_evicted_tokens", "Tokens evicted from each head of a request.")
_FREED = Counter("kvsift_freed_blocks", "Blocks that cuts have given back to the pool.")


class _Progress:
    def __init__(self, plan: CutPlan) -> None:
        self.plan, self._cuts = plan, plan.cuts()
        self.first = self.due = next(self._cuts, None)
        self.evicted = 0

    def advance(self) -> None:
        assert self.due is not None
        self.evicted, self.due = self.due.evicted, next(self._cuts, None)


class _Cutting(Scheduler):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        self._settings = Settings(**vllm_config.additional_config["kvsift"])
        self._progress: dict[str, _Progress] = {}
        coordinator = self.kv_cache_manager.coordinator
        (self._manager,) = coordinator.single_type_managers
        coordinator.cache_blocks = partial(self._publish, coordinator.cache_blocks)

    def add_request(self, request: Any) -> None:
        if not request.resumable:  # A prompt that is still arriving has no length to plan by.
            self._plan(request)
        super().add_request(request)

    def _plan(self, request: Any) -> None:
        prompt = request.num_prompt_tokens
        longest = min(prompt + request.max_tokens, self.max_model_len)
        settings = self._settings.overridden(request.sampling_params.extra_args)
        own = _Progress(plan := CutPlan(settings, prompt, longest, self._manager.block_size))
        if own.first is None or (scorer := plan.policy.scorer) is None:
            return
        self._progress[request.request_id] = own
        # A hit may include no block that the cut writes to, and no token whose query it needs.
        hit = 0 if scorer.needs else min(own.first.evicted, own.first.at - max(1, scorer.window))
        request.prefix_cache_hit_limit = request.get_max_cache_hit_length(hit)

    def _publish(self, cache_blocks: Any, request: Any, tokens: int) -> None:
        """Only the blocks that no cut rewrites, and that nothing evicted went into."""
        own = self._progress.get(request.request_id)
        cache_blocks(request, min(tokens, own.first.evicted) if own and own.first else tokens)

    def _reserve_prefill_lookahead(self, request: Any, computed: int, new: int) -> int:
        """vLLM's last word on a request's share of a step, whether it is running or waiting."""
        new = super()._reserve_prefill_lookahead(request, computed, new)
        own = self._progress.get(request.request_id)
        return min(new, own.due.at - computed) if own and own.due else new

    def _update_after_schedule(self, output: Any) -> None:
        super()._update_after_schedule(output)
        for data in output.scheduled_new_reqs:
            if own := self._progress.get(data.req_id):
                data.kvsift_plan = own.plan
        for name in output.num_scheduled_tokens.keys() & self._progress.keys():
            own = self._progress[name]
            if own.due and self.requests[name].num_computed_tokens == own.due.at:
                # A worker makes the cut before it begins any step that could reuse these.
                first, stop = (n // own.plan.block for n in (own.evicted, own.due.evicted))
                self._manager._remove_blocks_in_range(name, first, stop)
                _EVICTED.inc(own.due.evicted - own.evicted)
                _FREED.inc(stop - first)
                own.advance()

    def _preempt_request(self, request: Any, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        if own := self._progress.get(request.request_id):
            self._progress[request.request_id] = _Progress(own.plan)

    def _free_blocks(self, request: Any) -> None:
        super()._free_blocks(request)
        self._progress.pop(request.request_id, None)


class _AsyncCutting(_Cutting, AsyncScheduler):  # type: ignore[misc]
    pass


def scheduler(vllm_config: Any, **options: Any) -> Any:
    kind = _AsyncCutting if vllm_config.scheduler_config.async_scheduling else _Cutting
    return kind(vllm_config, **options)
