"""Says which answers can be checked, and gives the policies that a check runs with."""

import dataclasses
from typing import Any

from kvsift.engine.engine import Engine
from kvsift.engine.recall import has_full_cache
from kvsift.errors import KvsiftError
from kvsift.eviction.options import Budget, Mode
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorers import Trail
from kvsift.models.support import Context


def require_checkable(
    policy: Policy, num_beams: int = 1, engine: Engine[Any] | None = None
) -> None:
    """Refuses a check that has no full cache. Without an engine, it refuses only what all would."""
    if not has_full_cache(policy):
        raise KvsiftError(
            f"With {policy.mode.in_use[0]} the prompt is cut as it is read, so there is no full "
            "cache to check against. Leave out one of the two."
        )
    if engine and policy.mode.cache_bits and not engine.capabilities.prefills_unquantised:
        raise KvsiftError(
            f"With cache_bits, {engine.capabilities.name} quantises the prompt as it is read, so "
            "there is no full cache to check against. Leave out one of the two."
        )
    if num_beams > 1:
        raise KvsiftError("Beam search cannot be checked. Leave out check, or num_beams.")


def require_one_full_cache(context: Context, prompt: int, new: int) -> None:
    """Refuses an answer during which the model would rotate its whole cache anew."""
    if not context.keeps_its_rotation(prompt, new):
        length = context.rope_switch or context.rope_stretch
        raise KvsiftError(
            f"This model's rotary embedding changes past {length:,} tokens, so an answer that may "
            "cross that length cannot be checked."
        )


def drafting_policy(engine: Engine[Any], policy: Policy, length: int) -> Policy:
    """Returns the policy that drafts for `exact`: `trail`, at what `policy` keeps of `length`.

    The scorer cannot change an exact answer, and this one is cheap enough to run again and again.
    """
    mode = Mode(cache_bits=policy.mode.cache_bits)
    if policy.scorer is None:
        return dataclasses.replace(policy, mode=mode)
    tokens = max(policy.least, policy.budget.tokens(length, engine.token_bytes))
    return Policy(Trail(window=min(Trail.window, -(-tokens // 2))), Budget.parse(tokens), mode)


def smallest_policy(policy: Policy) -> Policy:
    """Returns a policy that keeps next to nothing, for a prefill whose cut is not used."""
    return Policy(Trail(window=1), Budget.parse(1), Mode(cache_bits=policy.mode.cache_bits))
