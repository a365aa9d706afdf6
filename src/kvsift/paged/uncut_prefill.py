"""Prefills a prompt that nothing is evicted from, in short passes that write to its blocks.

This is for the CPU. One pass over a long prompt would allocate each layer's keys between large
activations, and the C allocator would then hold about twice the cache. Short passes attend to
the same tokens, so the result differs only by rounding. A later turn, or a question on a document,
shares the blocks of what it continues.
"""

from contextlib import suppress

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.manager import BlockWriter, KVCacheManager
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device
from kvsift.engine.sequence import longest_parent
from kvsift.eviction.policy import Policy
from kvsift.models.tuning import mlp_tokens
from kvsift.paged.prefill import Prefill, PrefillSetup, pausing
from kvsift.paged.prefill_pass import StopForwardError
from kvsift.paged.sequence import FIRST_ROOM, PagedSequence


def uncut_pass_tokens(policy: Policy, device: torch.device) -> int | None:
    """Returns the length of one pass, or None if this policy or device takes no short passes."""
    if not policy.is_lossless or device.type != "cpu":
        return None
    return min(mlp_tokens(device), policy.mode.chunk or mlp_tokens(device))


def pass_tokens_for(setup: PrefillSetup, policy: Policy, tokens: int) -> int | None:
    """Returns the pass length for a prompt of `tokens`, or None if it takes no short passes."""
    if setup.is_plain and all(spec.reachable(tokens) == tokens for spec in setup.specs):
        return uncut_pass_tokens(policy, setup.runner.device)
    return None


def prefills_in_place(prefill: Prefill) -> bool:
    """Returns whether `prefill_in_place` can run this job, and gains by it."""
    job, prompt = prefill.job, prefill.job.prompt
    pass_tokens = pass_tokens_for(prefill.setup, prefill.schedule.policy, len(prompt.ids))
    is_cut = prompt.policy is not None or bool(prompt.forget)
    needs_more_output = job.logits != 1 or job.hidden_states or prompt.capture
    if pass_tokens is None or is_cut or needs_more_output or job.start:
        return False
    parent, _ = longest_parent(job.parents, prompt.ids)
    return len(prompt.ids) > pass_tokens if parent is None else parent.is_uncut


def prefill_in_place(prefill: Prefill, manager: KVCacheManager) -> PagedSequence:
    """Sets the prefill's output and returns its sequence. Call within `ModelRunner.prefilling`."""
    setup, job, ids = prefill.setup, prefill.job, prefill.job.prompt.ids
    setup.context.require_fits(len(ids))
    pass_tokens = pass_tokens_for(setup, prefill.schedule.policy, len(ids))
    assert pass_tokens is not None
    pass_tokens = min(pass_tokens, job.pass_tokens or pass_tokens)
    writer = BlockWriter(manager, len(ids), room=min(FIRST_ROOM, job.answer_tokens))
    parent, shared = longest_parent(job.parents, ids)
    if stored := prefill.stored_past(shared):
        shared = len(stored.ids)
        for layer, packed in enumerate(stored.drain()):
            writer.append(layer, 0, packed.dense())
    elif parent is not None:
        writer.continue_from(parent.kv, shared)

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        kv = writer.append(layer, start, DenseKV.of_new_tokens(key, value, start, query.dtype))
        if prefill.uncut is not None:
            prefill.uncut.record(layer, kv.keys, kv.values, stop)
        # Only the last pass's output is used, so the others end with their last layer's keys.
        if layer == len(setup.specs) - 1 and stop < len(ids):
            raise StopForwardError
        queries = query[0].unflatten(0, (key.shape[1], -1))  # [heads, group, new, dim]
        return backend_for(query.device).prefill(queries, kv, params).flatten(1, 2)[None]

    handler = pausing(attend, prefill.pause)
    for start in range(shared, len(ids), pass_tokens):
        stop = min(start + pass_tokens, len(ids))
        tokens = to_device([ids[start:stop]], setup.runner.device)
        with suppress(StopForwardError):
            prefill.output = setup.runner.forward(handler, tokens, torch.arange(start, stop)[None])
    snapshot = Snapshot(ids, len(ids), [], pinned=job.prompt.marks.pinned)
    sequence = PagedSequence(snapshot, prefill.schedule, job.answer_tokens)
    sequence.kv = writer.finish()
    return sequence
