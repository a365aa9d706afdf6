"""The server's limits, and the defaults that a request may override."""

from dataclasses import dataclass

from kvsift.engine.checking import require_checkable
from kvsift.engine.sampling_params import CheckMode, require_reuse
from kvsift.errors import KvsiftError, require_count, require_number
from kvsift.eviction.names import requested_policy
from kvsift.eviction.options import Budget
from kvsift.eviction.policy import DEFAULT_POLICY
from kvsift.eviction.scorer import Scorer
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import Method, parse_method


@dataclass(frozen=True, kw_only=True)
class Limits:
    cache_bytes: int
    budget: Budget | None
    new_tokens: int | None
    """The longest answer. If it is set, each request reserves room for all of its answer."""
    batch: int
    queue: int
    body_bytes: int

    def __post_init__(self) -> None:
        for name in ("new_tokens", "batch", "queue"):
            if (value := getattr(self, name)) is not None:
                require_count(f"--max-{name.replace('_', '-')}", value, 1)


@dataclass(frozen=True, kw_only=True)
class Defaults:
    plan: Plan
    repeat: Method
    """The method as the user gave it. In `plan`, the policy may have taken over its cut."""
    names_a_policy: bool
    reuse_documents: bool
    reuse: str = "wide"
    check: CheckMode | None = None
    check_share: float = 0
    """The share of the unchecked answers that are checked for the metrics alone."""

    def __post_init__(self) -> None:
        require_reuse(self.reuse)
        require_number("--check-share", self.check_share, 0, 1)
        if self.check_share:
            require_checkable(self.plan.policy)
        if self.repeat.is_slow:
            raise KvsiftError("summary and llmlingua would stall every other stream of a server.")

    def overridden(
        self, policy: str | None, budget: float | str | None, repeat: str | None
    ) -> Plan:
        if policy is None and budget is None and repeat is None:
            return self.plan
        default = self.plan.policy
        scorer: Scorer | str = default.scorer or "full"
        if policy is not None:
            scorer = requested_policy(policy) or "full"
        elif budget is not None and not self.names_a_policy:
            scorer = DEFAULT_POLICY  # A budget evicts even if the server only repeats.
        method = self.repeat if repeat is None else _requested_method(repeat)
        budget = str(default.budget) if budget is None else budget
        return Plan.of(scorer, budget, method, default.mode)


def _requested_method(text: str) -> Method:
    method = parse_method(text)
    if method.is_slow:
        raise KvsiftError("The server does not offer summary or llmlingua.")
    if method.partrep and method.partrep.gate is not None:
        raise KvsiftError("A request may not name a gate.")
    if method.partrep and method.partrep.has_own_selector:
        raise KvsiftError("A request may name only a built-in selector.")
    return method
