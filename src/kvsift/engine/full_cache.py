"""Checks that an uncut cache will fit in memory, and tells the user what a budget would save."""

import dataclasses
import logging
import weakref
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from kvsift.engine.checking import drafting_policy
from kvsift.engine.engine import Engine
from kvsift.errors import KvsiftError
from kvsift.eviction.options import DEFAULT_BUDGET, DEFAULT_CHUNK, Mode
from kvsift.eviction.policy import DEFAULT_POLICY, Policy
from kvsift.io.sizes import size
from kvsift.models.free_memory import free_bytes, release_unused_memory
from kvsift.store.store import Store

_LONG_PROMPT = 8_000  # The length to quote when the user's prompt is within the budget.
_log = logging.getLogger("kvsift")
_models_advised: weakref.WeakSet[Any] = weakref.WeakSet()


class CacheTooLargeError(KvsiftError):
    """The full cache does not fit in memory."""


def check_full_cache(engine: Engine[Any], prompt_tokens: list[int], cached: int = 0) -> None:
    """Refuses a batch whose uncut cache will not fit. Call it before the batch is prefilled.

    `cached` counts the tokens, over all the prompts, that an earlier sequence can supply.
    If the user chose no budget, it also logs what one would save, once for each model.
    """
    if not engine.capabilities.cuts or engine.policy.scorer is not None:
        return
    _require_memory(engine, prompt_tokens, cached)
    if engine.policy.is_unasked and engine.model not in _models_advised:
        _models_advised.add(engine.model)
        _log.warning(what_a_budget_saves(engine, max(prompt_tokens)))


def what_a_budget_saves(engine: Engine[Any], tokens: int = 0) -> str:
    """Says what the default budget saves on `tokens`, or on a long prompt if they fit within it."""
    if tokens <= DEFAULT_BUDGET:
        tokens = min(_LONG_PROMPT, engine.context.length or _LONG_PROMPT)
    full, kept = engine.full_bytes(tokens), engine.full_bytes(min(tokens, DEFAULT_BUDGET))
    return (
        f"With no budget nothing is evicted, and {tokens:,} tokens take {size(full)} of cache. "
        f"A budget of {DEFAULT_BUDGET} would keep {size(kept)}, and can change answers: "
        "`kvsift tune` finds the smallest that keeps yours."
    )


def drafting_in_place_of_full(
    engine: Engine[Any], store: Store, prompt_tokens: list[int], new: int
) -> Policy | None:
    """Returns a policy whose drafts `exact` can check on the store, if the prompts allow that."""
    if not (engine.capabilities.cuts and engine.capabilities.attends_to_store):
        return None
    has_one_rotation = all(engine.context.keeps_its_rotation(n, new) for n in prompt_tokens)
    if not (has_one_rotation and store.can_hold(sum(map(engine.stored_bytes, prompt_tokens)))):
        return None
    longest = max(prompt_tokens)
    policy = Policy.of(DEFAULT_POLICY, DEFAULT_BUDGET, engine.policy.mode)
    return drafting_policy(engine, policy, longest) if longest > DEFAULT_BUDGET else None


def fits_with_store(engine: Engine[Any], policy: Policy, prompt_tokens: list[int]) -> bool:
    """Returns whether a batch fits in memory, if its full caches stay in the store."""
    peak, free = engine.predicted_bytes_with_store(policy, max(prompt_tokens)), free_memory(engine)
    others = sum(engine.schedule(policy).kept(n) for n in prompt_tokens[1:]) * engine.token_bytes
    return peak is not None and free is not None and peak + 2 * others <= free


def largest_budget(fits: Callable[[Policy], bool], tokens: int, mode: Mode) -> int | None:
    """Returns the default policy's largest budget below `tokens` that `fits`, if there is one."""
    budgets = range(Policy.of(DEFAULT_POLICY, DEFAULT_BUDGET).least + mode.hold, tokens)
    too_large = bisect_left(
        budgets, True, key=lambda n: not fits(Policy.of(DEFAULT_POLICY, n, mode))
    )
    return budgets[too_large - 1] if too_large else None


def free_memory(engine: Engine[Any]) -> int | None:
    """Returns the free bytes on the engine's devices, or None if the system does not say."""
    amounts = [free_bytes(device) for device in engine.devices]
    return None if None in amounts else sum(filter(None, amounts))


def _require_memory(engine: Engine[Any], prompt_tokens: list[int], cached: int) -> None:
    needed, free = engine.predicted_bytes(engine.policy, prompt_tokens, cached), free_memory(engine)
    if needed is None or free is None or needed <= free:
        return
    release_unused_memory()  # An earlier prompt's cache may be free, but not yet given back.
    if needed <= (free := free_memory(engine) or free):
        return

    def fits(policy: Policy) -> bool:
        return (engine.predicted_bytes(policy, prompt_tokens) or 0) <= free

    longest, mode = max(prompt_tokens), engine.policy.mode
    whole = largest_budget(fits, longest, dataclasses.replace(mode, chunk=None))
    chunked = largest_budget(fits, longest, dataclasses.replace(mode, chunk=DEFAULT_CHUNK))
    options = [f"{whole}"] if whole else []
    if chunked and chunked > (whole or 0) and engine.context.can_resume(DEFAULT_CHUNK, longest):
        options.append(f"{chunked} with a chunk of {DEFAULT_CHUNK}")
    advice = (
        f"The largest budget that would fit is {', or '.join(options)}."
        if options
        else "No budget would fit either."
    )
    raise CacheTooLargeError(
        f"With nothing evicted, {sum(prompt_tokens):,} tokens need about {size(needed)} of memory, "
        f"and {size(free)} is free. {advice}"
    )
