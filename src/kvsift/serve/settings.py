"""What a server does unless a request says otherwise, and what a request may ask of it."""

from dataclasses import dataclass

from kvsift.engine.sampling_params import require_reuse
from kvsift.errors import KvsiftError, require_count
from kvsift.eviction.budget import Budget
from kvsift.eviction.names import requested_policy
from kvsift.eviction.policy import DEFAULT_POLICY
from kvsift.eviction.scorer import Scorer
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import Method, parse_method


@dataclass(frozen=True, kw_only=True)
class Limits:
    cache_bytes: int
    budget: Budget | None
    new_tokens: int
    batch: int
    queue: int
    body_bytes: int

    def __post_init__(self) -> None:
        for name in ("new_tokens", "batch", "queue"):
            require_count(f"--max-{name.replace('_', '-')}", getattr(self, name), 1)


@dataclass(frozen=True, kw_only=True)
class Defaults:
    plan: Plan
    repeat: Method
    """As it was given. In `plan`, `auto` may have left its cut to the policy."""
    names_a_policy: bool
    reuse_documents: bool
    reuse: str = "wide"

    def __post_init__(self) -> None:
        require_reuse(self.reuse)
        if self.repeat.is_slow:
            raise KvsiftError("summary and llmlingua would stall every other stream of a server.")

    def overridden(
        self, policy: str | None, budget: float | str | None, repeat: str | None
    ) -> Plan:
        if policy is None and budget is None and repeat is None:
            return self.plan
        own = self.plan.policy
        scorer: Scorer | str = own.scorer or "full"
        if policy is not None:
            scorer = requested_policy(policy) or "full"
        elif budget is not None and not self.names_a_policy:
            scorer = DEFAULT_POLICY  # Even where the server only repeats.
        method = self.repeat if repeat is None else _requested_method(repeat)
        return Plan.of(scorer, str(own.budget) if budget is None else budget, method, own.mode)


def _requested_method(text: str) -> Method:
    method = parse_method(text)
    if method.is_slow:
        raise KvsiftError("The server does not offer summary or llmlingua.")
    if method.partrep and method.partrep.gate is not None:
        raise KvsiftError("A request may not name a gate.")
    return method
