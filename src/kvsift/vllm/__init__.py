"""Eviction inside vLLM: `LLM(model, **kvsift.vllm.options(budget=1024))`."""

import logging
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.eviction.scorer import Scorer
from kvsift.vllm.repetition import repeated
from kvsift.vllm.settings import Settings

__all__ = ["options", "repeated"]

RELEASE = "0.35.0"


def options(
    policy: str | Scorer | None = None,
    *,
    budget: int | float | str | None = None,
    hold: bool = False,
) -> dict[str, Any]:
    """Returns the keyword arguments for vLLM's `LLM` or `EngineArgs`.

    Nothing is evicted unless a budget, a policy or `hold` is given, here or in a request. The
    policy then defaults to "auto", and the budget to 1024.

    A request may give `kvsift_policy` and `kvsift_budget` in its `extra_args`.
    """
    settings = Settings.checked(policy, budget, hold)
    require_vllm()
    if settings.policy is None:
        logging.getLogger("kvsift").warning(settings.announcement())
    return {
        "worker_cls": "kvsift.vllm.internals.worker.Worker",
        "scheduler_cls": "kvsift.vllm.internals.scheduler.scheduler",
        "logits_processors": ["kvsift.vllm.internals.refusals:RequestCheck"],
        "additional_config": {"kvsift": settings._asdict()},
    }


def require_vllm() -> None:
    try:
        installed = version("vllm").partition("+")[0]
    except PackageNotFoundError:
        installed = "none"
    if installed != RELEASE:
        raise KvsiftError(
            f"kvsift works inside vLLM {RELEASE} only, and found {installed}. "
            f"Install it with: pip install vllm=={RELEASE}"
        )
