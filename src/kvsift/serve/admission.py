"""How much cache a prompt must reserve, and whether the server can ever give it that."""

import dataclasses
from fractions import Fraction
from typing import Any

from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.engine import Engine
from kvsift.engine.full_cache import largest_budget
from kvsift.engine.prompt import Prompt
from kvsift.engine.serving import bytes_to_answer
from kvsift.eviction.policy import Policy
from kvsift.io.sizes import size
from kvsift.paged.engine import PagedEngine
from kvsift.serve.builders import ServedTurn
from kvsift.serve.errors import ApiError
from kvsift.serve.settings import Limits

_CONNECTOR_TOKENS = 32


def tokens_read(turn: ServedTurn) -> int:
    """At most, with its repetition."""
    layout = turn.layout
    repeated = len(layout.span) + _CONNECTOR_TOKENS if layout.head != layout.plain else 0
    return len(layout.plain) + repeated


class Admission:
    def __init__(self, engine: Engine[Any], limits: Limits) -> None:
        self._engine, self._limits, self._per_token = engine, limits, engine.token_bytes

    def require_allowed(self, policy: Policy, tokens: int) -> None:
        if self._limits.budget is None:
            return
        kept, allowed = (
            own.tokens(tokens, self._per_token) for own in (policy, self._limits.budget)
        )
        if kept > allowed:
            message = f"This would keep {kept:,} tokens, and this server allows {allowed:,}."
            raise ApiError(400, message, param="budget")

    def with_room_for_tools(self, policy: Policy, turn: ServedTurn) -> Policy:
        """Their definitions come on top of the budget, which is the conversation's."""
        if not turn.tools:
            return policy
        unit, tokens = policy.budget.unit, len(turn.layout.plain)
        each = {
            "tokens": Fraction(1),
            "bytes": Fraction(self._per_token),
            "fraction": Fraction(1, tokens),
        }
        amount = policy.budget.amount + len(turn.tools) * each[unit]
        return dataclasses.replace(policy, budget=dataclasses.replace(policy.budget, amount=amount))

    def within_the_cap(self, policy: Policy) -> Policy:
        """A late cut's first stage keeps less, rather than make a request too large to serve."""
        if (late := policy.late_cut) is None or not isinstance(self._engine, PagedEngine):
            return policy
        staged, cap = self._engine.setup.first_stage(policy), self._limits.cache_bytes
        room = (cap - self._engine.state_bytes) // self._per_token - late.steps - 2 * BLOCK_SIZE
        return dataclasses.replace(staged, widest=max(1, min(staged.widest, room)))

    def reservation(
        self, policy: Policy, turn: ServedTurn, document: list[int], most: int
    ) -> tuple[list[int], int]:
        """The document, unless there is no room to keep it apart, and the bytes to reserve."""
        engine, cap = self._engine, self._limits.cache_bytes
        if (needed := self._needed(policy, turn, most)) > cap:
            raise ApiError(
                400,
                f"This request needs {size(needed)} of cache, and this server has {size(cap)}. "
                + self._what_would_fit(policy, turn, most),
                "cache_limit_exceeded",
            )
        if not (document and isinstance(engine, PagedEngine)):
            return [], needed
        cut_by = engine.setup.policy_for(Prompt.document(document, policy))
        kept = policy.tokens(tokens_read(turn), self._per_token)
        beside = bytes_to_answer(cut_by, kept, 0, self._per_token) + engine.state_bytes
        apart = max(self._in_prefill(cut_by, turn, len(document), kept), needed + beside)
        return (document, apart) if apart <= cap else ([], needed)

    def _needed(self, policy: Policy, turn: ServedTurn, most: int) -> int:
        """Returns the most cache that a request holds, while it is prefilled or answered."""
        per_token, tokens = self._per_token, tokens_read(turn)
        kept = policy.tokens(tokens, per_token)
        new = self._engine.context.room_after(len(turn.layout.plain), most)
        needed = max(
            self._in_prefill(policy, turn, tokens, kept),
            bytes_to_answer(policy, kept, new, per_token),
        )
        wide = self.within_the_cap(policy).tokens(tokens, per_token)
        if (late := policy.late_cut) and wide > kept:
            needed = max(needed, (wide + late.steps + 2 * BLOCK_SIZE) * per_token)
        return needed + self._engine.state_bytes

    def _in_prefill(self, policy: Policy, turn: ServedTurn, tokens: int, kept: int) -> int:
        is_looked_at = turn.repeater.selector is not None or turn.likeliest is not None
        whole = policy.replays(tokens, self._per_token) or is_looked_at
        return self._per_token * min(tokens, kept + (policy.mode.chunk or tokens) * whole)

    def _what_would_fit(self, policy: Policy, turn: ServedTurn, most: int) -> str:
        if policy.scorer is not None:
            return "Lower the budget or max_tokens."
        if not isinstance(self._engine, PagedEngine):
            return "Shorten the prompt, or lower max_tokens."

        def fits(evicting: Policy) -> bool:
            needed = self._needed(self.with_room_for_tools(evicting, turn), turn, most)
            return needed <= self._limits.cache_bytes

        tokens = tokens_read(turn)
        if allowed := self._limits.budget:
            tokens = min(tokens, allowed.tokens(tokens, self._per_token) + 1)
        if budget := largest_budget(fits, tokens, policy.mode):
            return f"Nothing is evicted from it. The largest budget that would fit is {budget}."
        return "No budget would fit either. Lower max_tokens."
