"""Works out how much cache a request must reserve, and refuses one that could never fit."""

import dataclasses
from fractions import Fraction
from typing import Any, NamedTuple

from kvsift.engine.checking import drafting_policy
from kvsift.engine.engine import Engine
from kvsift.engine.full_cache import drafting_in_place_of_full, largest_budget
from kvsift.engine.prompt import Prompt
from kvsift.engine.sampling_params import CheckMode
from kvsift.engine.serving import check_bytes, reservation_bytes
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.io.sizes import size
from kvsift.serve.errors import ApiError
from kvsift.serve.prompts import ServedPrompt
from kvsift.serve.settings import Limits
from kvsift.store.store import Store


class Reservation(NamedTuple):
    policy: Policy
    document: list[int]
    """The prefix to cache on its own. It is empty if there is no room for that."""
    nbytes: int
    check: CheckMode | None


class Admission:
    def __init__(self, engine: Engine[Any], limits: Limits, store: Store) -> None:
        self._store = store
        self._engine, self._limits, self._token_bytes = engine, limits, engine.token_bytes

    def require_allowed(self, policy: Policy, tokens: int) -> None:
        """Refuses a policy that would keep more of a prompt than `--max-budget` allows."""
        if self._limits.budget is None:
            return
        schedule = self._engine.schedule(policy)
        held = min(tokens, schedule.held(tokens) + schedule.stride)  # It regrows under `hold`.
        if held > (allowed := self._limits.budget.tokens(tokens, self._token_bytes)):
            message = f"This would keep {held:,} tokens, and this server allows {allowed:,}."
            raise ApiError(400, message, param="budget")

    def reserve(
        self,
        policy: Policy,
        prompt: ServedPrompt,
        document: list[int],
        new: int,
        check: CheckMode | None,
    ) -> Reservation:
        engine, cap, policy = self._engine, self._limits.cache_bytes, self._fitted(policy, prompt)
        if check == "exact":
            policy, document = drafting_policy(engine, policy, prompt.max_length), []
        for_check = check_bytes(engine) if check and not policy.is_lossless else 0
        if (needed := self._peak_bytes(policy, prompt, new) + for_check) > cap:
            if policy.scorer is None and (reservation := self._exact_from_the_store(prompt, new)):
                return reservation
            message = f"This request needs {size(needed)} of cache, and this server has {size(cap)}"
            advice = self._advice(policy, prompt, new)
            raise ApiError(400, f"{message}. {advice}", "cache_limit_exceeded")
        if document and engine.capabilities.cuts:
            schedule = engine.schedule(policy, Prompt.document(document))
            document_bytes = reservation_bytes(engine, schedule.held(prompt.max_length, wide=True))
            total = max(
                self._prefill_bytes(schedule, prompt, len(document)), needed + document_bytes
            )
            if total <= cap:
                return Reservation(policy, document, total, check)
        return Reservation(policy, [], needed, check)

    def _exact_from_the_store(self, prompt: ServedPrompt, new: int) -> Reservation | None:
        """Returns a way to answer a request with no budget, whose full cache is over the cap."""
        policy = drafting_in_place_of_full(self._engine, self._store, [prompt.max_length], new)
        if policy is None or prompt.repeater.method.evicts:
            return None
        needed = self._peak_bytes(policy, prompt, new) + check_bytes(self._engine)
        return (
            Reservation(policy, [], needed, "exact") if needed <= self._limits.cache_bytes else None
        )

    def _fitted(self, policy: Policy, prompt: ServedPrompt) -> Policy:
        """Adds the tools' definitions to the budget, and limits the wide cache to what fits."""
        budget, tokens = policy.budget, len(prompt.layout.plain)
        per_token = {"tokens": 1, "bytes": self._token_bytes}.get(budget.unit, Fraction(1, tokens))
        amount = budget.amount + len(prompt.tools) * per_token
        steps = policy.late_cut.steps if policy.late_cut else 0
        room = self._limits.cache_bytes - reservation_bytes(self._engine, steps)
        budget = dataclasses.replace(budget, amount=amount)
        return dataclasses.replace(policy, budget=budget, wide_limit=room // self._token_bytes)

    def _peak_bytes(self, policy: Policy, prompt: ServedPrompt, new: int) -> int:
        """Returns the most cache that a request holds, while it is prefilled or answered."""
        engine, schedule, tokens = self._engine, self._engine.schedule(policy), prompt.max_length
        new = engine.context.fitting_new_tokens(len(prompt.layout.plain), new)
        held = max(schedule.peak_tokens(tokens, new), schedule.peak_before_late_cut(tokens))
        prefill_bytes = self._prefill_bytes(schedule, prompt, tokens) + engine.state_bytes
        return max(prefill_bytes, reservation_bytes(engine, held))

    def _prefill_bytes(self, schedule: CutSchedule, prompt: ServedPrompt, tokens: int) -> int:
        has_preview = prompt.repeater.selector is not None or prompt.num_logprobs is not None
        uncut = (schedule.policy.mode.chunk or tokens) * (has_preview or schedule.replays(tokens))
        return self._token_bytes * min(tokens, schedule.held(prompt.max_length) + uncut)

    def _advice(self, policy: Policy, prompt: ServedPrompt, new: int) -> str:
        if policy.scorer is not None:
            return "Lower the budget or max_tokens."
        if not self._engine.capabilities.cuts:
            return "Shorten the prompt, or lower max_tokens."

        def fits(evicting: Policy) -> bool:
            needed = self._peak_bytes(self._fitted(evicting, prompt), prompt, new)
            return needed <= self._limits.cache_bytes

        tokens = prompt.max_length
        if allowed := self._limits.budget:
            tokens = min(tokens, allowed.tokens(tokens, self._token_bytes) + 1)
        if budget := largest_budget(fits, tokens, policy.mode):
            return f"Nothing is evicted from it. The largest budget that would fit is {budget}."
        return "No budget would fit either. Lower max_tokens."
