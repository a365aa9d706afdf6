"""A scorer with its budget."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count
from kvsift.eviction.budget import DEFAULT_BUDGET, Budget
from kvsift.eviction.mode import PLAIN, Mode
from kvsift.eviction.names import parse_policy
from kvsift.eviction.scorer import NEEDS, LateCut, Layer, Scorer, as_scorer, traits

PolicyLike = str | Scorer | Callable[[Layer], Tensor]

DEFAULT_POLICY = "auto"

LONGEST_GUIDE = 256
"""How much of a question is prefilled after each chunk."""
_LONGEST_HEAD = 4  # Budgets or chunks. A layer is worked on at the length of its longest head.
_SHORT_STRIDE, _LONGEST_STRIDE = 16, 256  # A cut costs a few decode steps.


@dataclass(frozen=True)
class Policy:
    scorer: Scorer | None
    """None evicts nothing."""
    budget: Budget
    mode: Mode = PLAIN
    widest: int = 0
    """If not 0, this is a late cut's first stage, which keeps more: up to so many tokens."""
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
        parsed._check_mode()
        if parsed.budget.unit == "tokens":
            parsed._require_room(int(parsed.budget.amount), "")
        return parsed

    @property
    def least(self) -> int:
        """The fewest tokens that a head may hold."""
        return max(1, self.scorer.window + self.scorer.sinks) if self.scorer else 0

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

    def first_stage(self, context: int | None) -> "Policy":
        """What cuts a prompt that is about to be answered, or a chunk of any prompt."""
        if self.late_cut is None:
            return self
        room = context - self.passing if context and self.mode.renumber else sys.maxsize
        return dataclasses.replace(self, widest=min(room, self.widest or room))

    def last_stage(self, prompt: int, written: int, bytes_per_token: int) -> "Policy":
        """What cuts once `written` tokens follow a prompt. Without `hold` they come on top."""
        own = self.in_one_stage
        if self.mode.hold:
            return own
        kept = Fraction(own.tokens(prompt, bytes_per_token) + written)
        return dataclasses.replace(own, budget=Budget("tokens", kept))

    @property
    def in_one_stage(self) -> "Policy":
        return dataclasses.replace(self, widest=0) if self.widest else self

    def _check_mode(self) -> None:
        for name in {"hold", "renumber"}.intersection(self.mode.in_use):
            if self.scorer is None or self.budget.unit == "fraction":
                raise KvsiftError(
                    f"{name} needs a policy that evicts, and a budget in tokens or bytes."
                )
        if "replayed" in self.needs and self.mode.hold:
            raise KvsiftError("This policy replays the text at each cut, so it cannot hold.")

    def check_bytes(self, bytes_per_token: int) -> None:
        """A budget in bytes can be checked only against a model."""
        if self.budget.unit == "bytes":
            self._require_room(
                self.budget.tokens(0, bytes_per_token),
                f" ({int(self.budget.amount):,} bytes at {bytes_per_token:,} a token)",
            )

    def _require_room(self, tokens: int, origin: str) -> None:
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

    def tokens(self, seen: int, bytes_per_token: int) -> int:
        """Mean tokens per KV head to keep out of `seen`."""
        if self.scorer is None:
            return seen
        budget = self.budget.tokens(seen, bytes_per_token) - self.stride(bytes_per_token)
        # A fraction of a short prompt can fall below the window, through no fault of the setting.
        budget = max(self.least, budget)
        if self.widest and (late := self.late_cut):
            budget = max(budget, min(budget * late.slack, self.widest))
        return min(seen, budget)

    def require_room_for(self, marked: int, seen: int, bytes_per_token: int) -> None:
        budget = self.in_one_stage.tokens(sys.maxsize if self.mode.hold else seen, bytes_per_token)
        if marked and budget < marked + self.least and (self.mode.hold or budget < seen):
            raise KvsiftError(
                f"The {marked:,} marked tokens, and the {self.least} that this policy always "
                f"keeps, do not fit its {budget:,}. Raise the budget or mark less."
            )

    def replays(self, seen: int, bytes_per_token: int) -> bool:
        return "replayed" in self.needs and self.tokens(seen, bytes_per_token) < seen

    def longest_head(self, budget: int, context: int | None) -> int:
        """Left alone, one head can gather a dozen budgets over a long text."""
        chunk, longest = self.mode.chunk, sys.maxsize
        if chunk and self.shares_across_layers:
            longest = _LONGEST_HEAD * max(budget, chunk)
        if self.mode.renumber and context:  # A head's first key is as far away as the head is long.
            longest = min(longest, context - self.passing)
        return longest

    @property
    def passing(self) -> int:
        """The most tokens that follow what is kept, while a chunk is prefilled."""
        passes = 2 if "replayed" in self.needs else 1
        return passes * ((self.mode.chunk or 0) + max(LONGEST_GUIDE, self.least))

    def stride(self, bytes_per_token: int) -> int:
        """The slots that each cut leaves free under `hold`, and so the steps between two cuts."""
        if not self.mode.hold:
            return 0
        spare = self.budget.tokens(0, bytes_per_token) - self.least
        return min(_LONGEST_STRIDE, max(spare // 8, min(_SHORT_STRIDE, (spare + 1) // 2)))

    def next_cut(self, prefilled: int, bytes_per_token: int) -> int | None:
        """The tokens seen when decoding has filled the budget, given those at the last cut."""
        if not self.mode.hold:
            return None
        return max(self.budget.tokens(0, bytes_per_token), prefilled + self.stride(bytes_per_token))
