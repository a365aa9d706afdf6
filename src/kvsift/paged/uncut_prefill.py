"""Prefills a prompt that nothing is evicted from, in short passes that write to its blocks.

This is for the CPU. One pass over a long prompt would allocate each layer's keys between large
activations, and the C allocator would then hold about twice the cache. Short passes attend to
the same tokens, so the result differs only by rounding. A later turn, or a question on a document,
shares the blocks of what it continues.
"""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.manager import BlockWriter, ContinuationWriter, KVCacheManager, NewSequenceWriter
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import Extended, Extension, Pause
from kvsift.engine.sequence import longest_parent
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.models.tuning import mlp_tokens
from kvsift.paged.prefill import PrefillSetup, pausing
from kvsift.paged.prefill_pass import StopForwardError
from kvsift.paged.sequence import FIRST_ROOM, PagedSequence


def uncut_pass_tokens(policy: Policy, device: torch.device) -> int | None:
    """Returns the length of one pass, or None if this policy or device takes no short passes."""
    if policy.scorer is not None or policy.mode.cache_bits or device.type != "cpu":
        return None
    return min(mlp_tokens(device), policy.mode.chunk or mlp_tokens(device))


def pass_tokens_for(setup: PrefillSetup, policy: Policy, tokens: int) -> int | None:
    """Returns the length of one pass over so many tokens, or None if they take another path."""
    if setup.is_plain and all(spec.reachable(tokens) == tokens for spec in setup.specs):
        return uncut_pass_tokens(policy, setup.runner.device)
    return None


def prefills_in_place(setup: PrefillSetup, job: Extension, schedule: CutSchedule) -> bool:
    """Returns whether `prefill_in_place` can run this job, and gains by it."""
    prompt = job.prompt
    pass_tokens = pass_tokens_for(setup, schedule.policy, len(prompt.ids))
    is_cut = prompt.policy is not None or bool(prompt.forget)
    needs_more_output = job.logits != 1 or job.hidden_states or prompt.capture
    if pass_tokens is None or is_cut or needs_more_output or job.start:
        return False
    parent, _ = longest_parent(job.parents, prompt.ids)
    return len(prompt.ids) > pass_tokens if parent is None else parent.is_uncut


def prefill_in_place(
    setup: PrefillSetup,
    manager: KVCacheManager,
    job: Extension,
    schedule: CutSchedule,
    pause: Pause,
) -> Extended:
    """Returns the sequence and its last logits. Call it within `ModelRunner.prefilling`."""
    ids, runner = job.prompt.ids, setup.runner
    setup.context.require_fits(len(ids))
    pass_tokens = pass_tokens_for(setup, schedule.policy, len(ids))
    assert pass_tokens is not None
    pass_tokens = min(pass_tokens, job.pass_tokens or pass_tokens)
    room = min(FIRST_ROOM, job.answer_tokens)
    parent, shared = longest_parent(job.parents, ids)
    writer = (
        NewSequenceWriter(manager, len(ids), room)
        if parent is None
        else ContinuationWriter(parent.kv, shared, len(ids), room)
    )
    for start in range(shared, len(ids), pass_tokens):
        stop = min(start + pass_tokens, len(ids))
        # Only the last pass's output is used, so the others end with their last layer's keys.
        last_layer = len(setup.specs) - 1 if stop < len(ids) else None
        handler = pausing(partial(_attend, writer, start, last_layer), pause)
        tokens = to_device([ids[start:stop]], runner.device)
        with suppress(StopForwardError):
            output = runner.forward(handler, tokens, torch.arange(start, stop)[None])
    snapshot = Snapshot(ids, len(ids), [], pinned=job.prompt.marks.pinned)
    sequence = PagedSequence(snapshot, schedule, job.answer_tokens)
    sequence.kv = writer.finish()
    return Extended(sequence, output)


def _attend(
    writer: BlockWriter,
    start: int,
    last_layer: int | None,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
) -> Tensor:
    positions = torch.arange(start, start + key.shape[2], dtype=torch.int32)
    kv = writer.append(layer, start, DenseKV.of_new_tokens(key, value, positions, query.dtype))
    if layer == last_layer:
        raise StopForwardError
    queries = query[0].unflatten(0, (key.shape[1], -1))  # [heads, group, new, dim]
    return backend_for(query.device).prefill(queries, kv, params).flatten(1, 2)[None]
