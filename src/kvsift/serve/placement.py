"""Gives a prompt's choices their reservation, the caches that they may use, and any check."""

import random
import secrets
from functools import partial
from typing import Any

from kvsift.engine.checking import require_checkable, require_one_full_cache
from kvsift.engine.engine import Engine
from kvsift.engine.recall import can_recall
from kvsift.engine.sampling_params import CheckMode
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import GenerationRequest
from kvsift.reader.plan import Plan
from kvsift.serve.admission import Admission
from kvsift.serve.choice import Choice
from kvsift.serve.settings import Defaults
from kvsift.store.store import Store


class Placement:
    def __init__(
        self, engine: Engine[Any], admission: Admission, defaults: Defaults, store: Store
    ) -> None:
        self._engine, self._admission, self._defaults, self._store = (
            engine,
            admission,
            defaults,
            store,
        )
        self._random = random.Random()
        if defaults.check or defaults.check_share:
            require_checkable(defaults.plan.policy, engine=engine)

    def place(
        self, choices: list[Choice], request: GenerationRequest, plan: Plan, before_question: str
    ) -> None:
        prompt, max_tokens = choices[0].prompt, choices[0].max_tokens
        if (reuse_documents := request.reuse_documents) is None:
            reuse_documents = self._defaults.reuse_documents
        document = prompt.document(before_question) if reuse_documents else []
        reuse = self._reuse(request, plan, bool(document))
        # A check cannot follow an answer past the length at which the model's rotation changes.
        checkable = self._engine.context.new_tokens_in_one_rotation(prompt.max_length, max_tokens)
        initial = self._admission.initial_answer_tokens(max_tokens)
        must_fit = min(initial, checkable) if initial < max_tokens else max_tokens
        asked = self._asked_check(request, plan, prompt.max_length, must_fit)
        check = asked or self._sampled_check(prompt.max_length, initial)
        reserve = partial(self._admission.reserve, plan.policy, prompt, document, max_tokens)
        try:
            reservation = reserve(check)
        except ApiError:
            if check == asked:
                raise
            reservation = reserve(None)  # A check for the metrics never costs a client its answer.
        # Under `none` a check still needs the store, but it shares nothing with other requests.
        salt = secrets.token_hex() if reuse == "none" else request.cache_salt
        shows_check = asked is not None or reservation.check == "exact"
        if shows_check and not reservation.policy.is_lossless:
            max_tokens = checkable
        for choice in choices:
            choice.policy, choice.document, choice.reserved_bytes, choice.check, new = reservation
            choice.max_tokens, choice.answer_tokens = max_tokens, new - 1
            choice.settings, choice.reuse = (plan, prompt.tools, request.cache_salt), reuse
            choice.cache_key = choice.settings, prompt.quotes, reuse
            choice.shows_check = shows_check
            choice.store = self._store if reuse == "wide" or choice.check else None
            choice.salt, choice.has_cut_parents = salt, plan.evicts
            if (reuse == "wide" or choice.check == "exact") and not choice.policy.is_lossless:
                choice.may_reuse_prefix = choice.reusable = False  # It is cut from the store.

    def _reuse(self, request: GenerationRequest, plan: Plan, has_document: bool) -> str:
        if not self._engine.capabilities.cuts:
            return "none"
        reuse = request.reuse or self._defaults.reuse
        # A repetition's own cut does not matter here, since a turn that repeats is never continued.
        recalls = can_recall(plan.policy) and not (has_document and plan.evicts)
        return "cut" if reuse == "wide" and not recalls else reuse

    def _asked_check(
        self, request: GenerationRequest, plan: Plan, prompt_tokens: int, max_tokens: int
    ) -> CheckMode | None:
        check = request.check or self._defaults.check
        if check is None or check == "none":
            return None
        require_checkable(plan.policy, engine=self._engine)
        if plan.evicts:
            require_one_full_cache(self._engine.context, prompt_tokens, max_tokens)
        return check

    def _sampled_check(self, prompt_tokens: int, max_tokens: int) -> CheckMode | None:
        is_sampled = self._random.random() < self._defaults.check_share
        can_check = self._engine.context.keeps_its_rotation(prompt_tokens, max_tokens)
        return "report" if is_sampled and can_check else None
