"""Combines a user's options into an eviction policy and a repetition method that agree."""

import dataclasses
from dataclasses import dataclass

from kvsift.engine.recall import can_recall
from kvsift.errors import KvsiftError
from kvsift.eviction.options import DEFAULT_BUDGET, PLAIN, Mode
from kvsift.eviction.policy import Policy, PolicyLike
from kvsift.repeat.methods import Method, parse_method


@dataclass(frozen=True)
class Plan:
    policy: Policy
    method: Method

    @classmethod
    def of(
        cls,
        policy: PolicyLike | None,
        budget: int | float | str | None,
        repeat: str | Method | None,
        mode: Mode = PLAIN,
    ) -> "Plan":
        """Builds the plan for a user's options. It evicts only if one of them asks for that."""
        method = parse_method("none" if repeat is None else repeat)
        asks_for_a_policy = policy is not None or budget is not None or mode.hold or mode.renumber
        if repeat is None or asks_for_a_policy:
            parsed = Policy.requested(policy, budget, mode)
        else:
            # With a repetition, `chunk` alone does not switch the default policy on.
            parsed = (
                Policy.of("full", DEFAULT_BUDGET, mode) if method.evicts else Policy.unasked(mode)
            )
        if parsed.scorer is not None and (method := method.without_its_cut()).evicts:
            raise KvsiftError(
                "echo, full-h2o and full-trail cut the cache by their own rule, and take no policy "
                "or budget. To choose those yourself, use the repetition 'full'."
            )
        if mode.in_use and not method.supports_mode:
            raise KvsiftError(f"echo and full-h2o cut by their own rule, without {mode.in_use[0]}.")
        if mode.chunk and method.reads_whole_prompt:
            raise KvsiftError(
                f"This repetition reads the whole prompt to choose from it, which {mode.in_use[0]} "
                "is there to avoid. Use the repetition 'full', or none."
            )
        return cls(parsed, method)

    def holding(self, hold: bool | None) -> "Plan":
        """Returns the plan with `hold` set. None switches it on if the policy allows it."""
        policy = self.policy
        if policy.scorer is None and not hold:
            return self
        mode = dataclasses.replace(policy.mode, hold=hold is not False)
        try:
            return Plan.of(policy.scorer or "full", str(policy.budget), self.method, mode)
        except KvsiftError:
            if hold:
                raise
            return self

    @property
    def can_recall(self) -> bool:
        """Whether a later turn can be cut from the store, in place of continuing a cut cache."""
        return can_recall(self.policy) and not self.method.evicts

    @property
    def evicts(self) -> bool:
        """Whether the plan needs a kvsift cache, because transformers' cache would not do."""
        return self.policy.scorer is not None or self.method.evicts or bool(self.policy.mode.in_use)
