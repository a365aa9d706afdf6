"""Holds a server's policy and budget, and checks a request's overrides of them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from kvsift.engine.capabilities import Capabilities
from kvsift.errors import KvsiftError, require_choice
from kvsift.eviction.names import parse_policy, policy_text, requested_policy
from kvsift.eviction.options import Budget, Mode
from kvsift.eviction.policy import DEFAULT_POLICY, Policy
from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers import Auto

DEFAULT_BUDGET = 1024
POLICY, BUDGET, REPEAT = "kvsift_policy", "kvsift_budget", "kvsift_repeat"
_LONGEST_TEXT = 200
_VLLM = Capabilities(
    name="vLLM",
    unequal_heads=False,
    replays=False,
    gates=False,
    holds_any_scorer=False,
    byte_budgets=False,
)


class Settings(NamedTuple):
    """The plugin's options. They are text, because vLLM sends them to other processes."""

    policy: str | None
    """None if nothing asked for eviction. A request that gives a budget then gets the default."""
    budget: str
    hold: bool

    @classmethod
    def checked(
        cls, policy: str | Scorer | None, budget: int | float | str | None, hold: bool
    ) -> "Settings":
        if policy is None and budget is None and not hold:
            return cls(None, str(DEFAULT_BUDGET), hold)
        policy = DEFAULT_POLICY if policy is None else policy
        budget = DEFAULT_BUDGET if budget is None else budget
        text = policy if isinstance(policy, str) else policy_text(policy)
        if text is None:
            raise KvsiftError("vLLM's workers must import your scorer. Name it as module:name.")
        _VLLM.require(Policy.of(scorer_of(text) or "full", budget, Mode(hold=hold)), text)
        return cls(text, str(budget), hold)

    def overridden(self, extra: Mapping[str, Any] | None) -> "Settings":
        """Returns the settings for a request whose `extra_args` have passed `check_request`."""
        extra = extra or {}
        policy = DEFAULT_POLICY if self.policy is None and BUDGET in extra else self.policy
        return self._replace(
            policy=extra.get(POLICY, policy), budget=str(extra.get(BUDGET, self.budget))
        )

    def announcement(self) -> str:
        """Returns the line that names the policy and the budget at start-up."""
        if self.policy is None:
            return (
                f"kvsift evicts nothing, since it has no budget. A budget of {DEFAULT_BUDGET} "
                "would free all but that many of each prompt's tokens, and can change answers: "
                "`kvsift tune --policy even:linger` finds the smallest that keeps yours."
            )
        if scorer_of(self.policy) is None:
            return "kvsift evicts nothing, under the policy full."
        return f"kvsift evicts by the policy {self.policy}, to a budget of {self.budget}."

    def for_prompt(self, tokens: int) -> Policy:
        """Returns the policy for a prompt of this length, with its budget in tokens."""
        scorer, budget = scorer_of(self.policy or "full"), Budget.parse(self.budget)
        if scorer is None:
            return Policy(None, budget)
        kept = max(Policy(scorer, budget).least + self.hold, budget.tokens(tokens, 1))
        return Policy(scorer, Budget.parse(kept), Mode(hold=self.hold and not scorer.needs))


def check_request(extra: Mapping[str, Any] | None) -> None:
    given = {key: value for key, value in (extra or {}).items() if key.startswith("kvsift")}
    for name, value in given.items():
        if name == REPEAT:
            raise KvsiftError(f"{REPEAT} is for the server. Offline, use kvsift.vllm.repeated.")
        require_choice("argument", name, (POLICY, BUDGET))
        if len(str(value)) > _LONGEST_TEXT or (name == POLICY and not isinstance(value, str)):
            raise KvsiftError(f"{name} must be a text of at most {_LONGEST_TEXT} characters.")
    text = given.get(POLICY, "full")
    requested_policy(text)
    _VLLM.require(Policy.of(scorer_of(text) or "full", given.get(BUDGET, 1.0)), text)


@lru_cache(256)
def scorer_of(text: str) -> Scorer | None:
    """Parses a policy. `auto` becomes its variant with equal heads."""
    scorer = parse_policy(text)
    return parse_policy(f"even:{scorer.stands_for}") if isinstance(scorer, Auto) else scorer
