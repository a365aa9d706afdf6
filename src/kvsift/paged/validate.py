"""Whether a policy can run on a model."""

import dataclasses
from typing import Any

from kvsift.cache.spec import LayerSpec, token_bytes
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import LONGEST_GUIDE, Policy
from kvsift.eviction.scorer import Scorer, traits
from kvsift.models.support import Context
from kvsift.paged.replay import replay_size
from kvsift.text.prompts import Prompts


def validate_policy(policy: Policy, config: Any, specs: list[LayerSpec]) -> None:
    if policy.mode.renumber:
        _require_rotary("renumber", config, specs)
    if policy.mode.cache_bits == 4 and any(own.key_dim % 2 or own.value_dim % 2 for own in specs):
        raise KvsiftError("4 bits need keys and values of an even size. Use 8.")
    if policy.scorer is not None:
        validate_scorer(policy.scorer, config, specs)
    require_room(policy, Context.of(config), token_bytes(specs, policy.mode.cache_bits))


def validate_scorer(scorer: Scorer, config: Any, specs: list[LayerSpec]) -> None:
    if traits(scorer).asks_gate:
        specs[0].gate(specs[0].device)
    if "forecast" in scorer.needs:
        _require_rotary("A forecast of the queries", config, specs)


def require_room(policy: Policy, context: Context, bytes_per_token: int) -> None:
    """What the configuration is enough to check."""
    policy.check_bytes(bytes_per_token)
    if not (policy.mode.renumber and policy.mode.chunk and context.length):
        return
    budget, question = policy.budget.tokens(0, bytes_per_token), max(LONGEST_GUIDE, policy.least)
    if budget + policy.passing > context.length:
        replay = ", and their replay," * ("replayed" in policy.needs)
        raise KvsiftError(
            f"To renumber, the budget ({budget:,}), a chunk ({policy.mode.chunk:,}) and {question} "
            f"tokens of a question{replay} must fit the model's "
            f"context of {context.length:,}. Lower the budget or the chunk."
        )


def document_policy(
    policy: Policy, tokens: int, prompts: Prompts, config: Any, bytes_per_token: int
) -> Policy:
    """What evicts from a text of so many tokens before any question is known."""
    scorer = traits(policy.scorer).for_documents if policy.scorer else None
    if scorer is None:
        return policy
    own, context = dataclasses.replace(policy, scorer=scorer), Context.of(config)
    try:
        require_room(own, context, bytes_per_token)
        replay_size(tokens, prompts, context.under(policy.mode).length)
    except KvsiftError:
        return policy
    return own


def _require_rotary(what: str, config: Any, specs: list[LayerSpec]) -> None:
    if any(spec.rope is None for spec in specs):
        raise KvsiftError(
            f"{what} needs rotary positions of fixed frequencies, which kvsift did not find in "
            f"this {config.model_type} model."
        )
