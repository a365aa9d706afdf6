"""Eviction inside vLLM: `LLM(model, **kvsift.vllm.options(budget=1024))`."""

from typing import Any

from kvsift.eviction.policy import DEFAULT_POLICY
from kvsift.eviction.scorer import Scorer
from kvsift.vllm.release import require_vllm
from kvsift.vllm.repetition import repeated
from kvsift.vllm.settings import DEFAULT_BUDGET, Settings

__all__ = ["options", "repeated"]


def options(
    policy: str | Scorer = DEFAULT_POLICY,
    *,
    budget: int | float | str = DEFAULT_BUDGET,
    hold: bool = False,
) -> dict[str, Any]:
    """Keyword arguments for vLLM's `LLM` or `EngineArgs`.

    A request may give `kvsift_policy` and `kvsift_budget` in its `extra_args`.
    """
    settings = Settings.checked(policy, budget, hold)
    require_vllm()
    return {
        "worker_cls": "kvsift.vllm.internals.worker.Worker",
        "scheduler_cls": "kvsift.vllm.internals.scheduler.scheduler",
        "logits_processors": ["kvsift.vllm.internals.requests:RequestCheck"],
        "additional_config": {"kvsift": settings._asdict()},
    }
