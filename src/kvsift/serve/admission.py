"""Works out how much cache a request must reserve, and refuses one that could never fit."""

import dataclasses
from bisect import bisect_left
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
from kvsift.protocol.errors import ApiError
from kvsift.reader.tools import with_room_for_tools
from kvsift.serve.prompts import ServedPrompt
from kvsift.serve.settings import Limits
from kvsift.store.store import Store

INITIAL_ANSWER_TOKENS = 1024
"""A request reserves room for this much of its answer, and the scheduler adds more later."""
_SHORTEST_ANSWER = 16  # If fewer tokens fit, the request is refused, and told a budget.


class Reservation(NamedTuple):
    policy: Policy
    document: list[int]
    """The prefix to cache on its own. It is empty if there is no room for that."""
    nbytes: int
    check: CheckMode | None
    planned_tokens: int
    """How many of the answer's tokens it has room for."""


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

    def initial_answer_tokens(self, max_tokens: int) -> int:
        """Returns how many of an answer's tokens are to be reserved for before it starts."""
        return max_tokens if self._limits.new_tokens else min(max_tokens, INITIAL_ANSWER_TOKENS)

    def reserve(
        self,
        policy: Policy,
        prompt: ServedPrompt,
        document: list[int],
        max_tokens: int,
        check: CheckMode | None,
    ) -> Reservation:
        engine, cap, policy = self._engine, self._limits.cache_bytes, self._fitted(policy, prompt)
        new = self.initial_answer_tokens(max_tokens)
        if check == "exact":
            policy, document = drafting_policy(engine, policy, prompt.max_length), []
        for_check = check_bytes(engine) if check and not policy.is_lossless else 0

        def needed_for(tokens: int) -> int:
            return self._peak_bytes(policy, prompt, tokens) + for_check

        if needed_for(new) > cap:
            if policy.scorer is None and (reservation := self._exact_from_the_store(prompt, new)):
                return reservation
            if new < max_tokens:  # The answer runs as far as the memory allows.
                first_over_cap = bisect_left(range(new), True, key=lambda n: needed_for(n) > cap)
                new = max(_SHORTEST_ANSWER, first_over_cap - 1)
        if (needed := needed_for(new)) > cap:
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
                return Reservation(policy, document, total, check, new)
        return Reservation(policy, [], needed, check, new)

    def _exact_from_the_store(self, prompt: ServedPrompt, new: int) -> Reservation | None:
        """Returns a way to answer a request with no budget, whose full cache is over the cap."""
        policy = drafting_in_place_of_full(self._engine, self._store, [prompt.max_length], new)
        if policy is None or prompt.repeater.method.evicts:
            return None
        needed = self._peak_bytes(policy, prompt, new) + check_bytes(self._engine)
        fits = needed <= self._limits.cache_bytes
        return Reservation(policy, [], needed, "exact", new) if fits else None

    def _fitted(self, policy: Policy, prompt: ServedPrompt) -> Policy:
        """Adds the tools' definitions to the budget, and limits the wide cache to what fits."""
        tokens = len(prompt.layout.plain)
        policy = with_room_for_tools(policy, prompt.tools, tokens, self._token_bytes)
        steps = policy.late_cut.steps if policy.late_cut else 0
        room = self._limits.cache_bytes - reservation_bytes(self._engine, steps)
        return dataclasses.replace(policy, wide_limit=room // self._token_bytes)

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
