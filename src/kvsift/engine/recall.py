"""Decides which prompts can be recalled from the store, and how much of each."""

from kvsift.engine.engine import Extension
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.models.support import Context
from kvsift.store.segments import SEGMENT_TOKENS, whole_segments
from kvsift.store.uncut import UncutKV

_NEED_EVERY_QUERY = {"queries", "received", "forecast"}


def has_full_cache(policy: Policy) -> bool:
    """Returns whether a prefill attends to all of its prompt. One that cuts its chunks does not."""
    return policy.mode.chunk is None or policy.is_lossless


def can_recall(policy: Policy) -> bool:
    """Returns whether a cut after a stored prefix is the same as after a fresh prefill."""
    return has_full_cache(policy) and _NEED_EVERY_QUERY.isdisjoint(policy.needs)


def uses_store(job: Extension, policy: Policy, context: Context) -> bool:
    length, use = len(job.prompt.ids), job.store
    # Past its original context, dynamic RoPE rotates a prefix differently in every prompt.
    if use is None or not has_full_cache(policy) or length > (context.rope_stretch or length):
        return False
    return use.wants_verifier or (can_recall(policy) and length >= SEGMENT_TOKENS)


def most_recalled(job: Extension, policy: Policy) -> int:
    """Returns the most tokens that need no prefill. The rest give the logits and the queries."""
    prompt = job.prompt
    if not can_recall(policy):
        return 0
    most = len(prompt.ids) - max(1, job.logits, policy.scorer.window if policy.scorer else 0)
    return max(0, min(most, prompt.max_cached_tokens) if prompt.capture else most)


def state_stops(
    uncut: UncutKV | None, job: Extension, schedule: CutSchedule, start: int
) -> list[int]:
    """Returns the lengths after `start` at which a prefill saves its recurrent state.

    One is where this prompt leaves an earlier one, as at the end of a shared system message.
    The other is the last that another question or a later turn would share.
    """
    if uncut is None:
        return []
    before_question = len(job.prompt.ids) - schedule.tail(job.prompt.question)
    last = whole_segments(min(most_recalled(job, schedule.policy), before_question))
    return sorted({stop for stop in (min(uncut.stored_tokens, last), last) if stop > start})
