"""Compiling the decode step before any prompt needs it."""

from dataclasses import replace

import torch

from kvsift.cache.block_pool import PAGE
from kvsift.cache.packed import PackedKV
from kvsift.engine.batch import Batch, SiftedBatch
from kvsift.engine.prompt import Prompt


def warm_up(empty: Batch) -> float:
    """Step a made-up row through each layout that the policy can give. Returns the seconds."""
    batch = empty.fork()
    if not (isinstance(batch, SiftedBatch) and batch.stats().compiled):
        return 0.0
    before, token = batch.stats().warmup_s, torch.zeros(1, 1, dtype=torch.long)
    scorer = batch.cache._policy.scorer
    with batch.open():
        batch.read([lambda _: Prompt([0, 0])])
        batch.step(token)
        if scorer is not None and scorer._rivalry is not None:
            row = batch.cache._store.row(0)
            batch.hold([replace(row, layers=[_unequal(lanes) for lanes in row.layers])])
            batch.step(token)
    return batch.stats().warmup_s - before


def _unequal(lanes: PackedKV) -> PackedKV:
    """One slot in each head, and a page more in the last."""
    indices = torch.zeros(len(lanes.counts), PAGE + 1, dtype=torch.long)
    indices[:-1, :PAGE] = -1
    return lanes.take(indices)
