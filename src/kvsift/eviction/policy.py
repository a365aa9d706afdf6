"""A policy is a scorer, a budget and a mode."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count
from kvsift.eviction.names import parse_policy
from kvsift.eviction.options import DEFAULT_BUDGET, PLAIN, Budget, Mode
from kvsift.eviction.scorer import NEEDS, LateCut, Layer, Scorer, as_scorer, traits

PolicyLike = str | Scorer | Callable[[Layer], Tensor]

DEFAULT_POLICY = "auto"


@dataclass(frozen=True)
class Policy:
    scorer: Scorer | None
    """With None, nothing is evicted."""
    budget: Budget
    mode: Mode = PLAIN
    wide_limit: int = sys.maxsize
    """The most tokens that the cut before a late cut may keep. A server lowers it to fit."""
    is_unasked: bool = dataclasses.field(default=False, compare=False)
    """True if the whole cache is kept only because the user chose no policy or budget."""

    @classmethod
    def requested(
        cls, policy: PolicyLike | None, budget: int | float | str | None, mode: Mode = PLAIN
    ) -> "Policy":
        """Builds the policy for a user's options. It evicts only if one of them asks for that."""
        if policy is None and budget is None and not mode.asks_to_evict:
            return cls.unasked(mode)
        policy = DEFAULT_POLICY if policy is None else policy
        return cls.of(policy, DEFAULT_BUDGET if budget is None else budget, mode)

    @classmethod
    def unasked(cls, mode: Mode = PLAIN) -> "Policy":
        """Builds the policy of a user who asked for no eviction. Its budget is not applied."""
        return cls(None, Budget.parse(DEFAULT_BUDGET), mode, is_unasked=True)

    @classmethod
    def of(cls, policy: PolicyLike, budget: int | float | str, mode: Mode = PLAIN) -> "Policy":
        scorer = parse_policy(policy) if isinstance(policy, str) else as_scorer(policy)
        if scorer is not None:
            require_count("A scorer's window", scorer.window, 0)
            require_count("A scorer's sinks", scorer.sinks, 0)
            for need in scorer.needs:
                require_choice("need", need, NEEDS)
        parsed = cls(scorer, Budget.parse(budget), mode)
        name = "hold" if mode.hold else "renumber"
        if (mode.hold or mode.renumber) and (scorer is None or parsed.budget.unit == "fraction"):
            raise KvsiftError(
                f"{name} needs a policy that evicts, and a budget in tokens or bytes."
            )
        if "replayed" in parsed.needs and mode.hold:
            raise KvsiftError("This policy replays the text at each cut, so it cannot hold.")
        if parsed.budget.unit == "tokens":
            parsed.require_budget(int(parsed.budget.amount))
        return parsed

    @property
    def least(self) -> int:
        """The fewest tokens that a head may hold."""
        return max(1, self.scorer.window + self.scorer.sinks) if self.scorer else 0

    @property
    def is_lossless(self) -> bool:
        """Whether the cache is the full cache: nothing is evicted or quantised."""
        return self.scorer is None and not self.mode.cache_bits

    @property
    def needs(self) -> tuple[str, ...]:
        return self.scorer.needs if self.scorer else ()

    @property
    def shares_across_layers(self) -> bool:
        sharing = traits(self.scorer).sharing if self.scorer else None
        return sharing is not None and sharing.across_layers

    @property
    def late_cut(self) -> LateCut | None:
        return traits(self.scorer).late_cut if self.scorer else None

    def require_budget(self, tokens: int, origin: str = "") -> None:
        """Refuses a budget of `tokens` if it is too small. The message includes `origin`."""
        if tokens < self.least:
            raise KvsiftError(
                f"The budget of {tokens} tokens{origin} is below the {self.least} that this policy "
                "always keeps (its window and sinks). Raise the budget or shrink the window."
            )
        if tokens == self.least and self.mode.hold:
            raise KvsiftError(
                f"The budget of {tokens} tokens{origin} is just what this policy always keeps, "
                "which leaves hold no room for an answer. Raise it."
            )


KEEP_ALL = Policy.of("full", 1)
