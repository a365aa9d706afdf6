"""Connects the paged engine's prefills to the store."""

from typing import Any, NamedTuple

from kvsift.engine.engine import Extended
from kvsift.engine.memory import SAFE_SHARE
from kvsift.engine.recall import uses_store
from kvsift.engine.verifier import StoreUse
from kvsift.identity.contents import store_scope
from kvsift.models.free_memory import free_bytes, trim_heap
from kvsift.paged.memory_plan import Sizes
from kvsift.paged.prefill import Prefill, PrefillSetup
from kvsift.paged.stored import layout_of
from kvsift.paged.verifier import PagedVerifier, ToBlocks
from kvsift.probe.layers import layer_specs
from kvsift.store.segments import SEGMENT_TOKENS, SegmentLayout
from kvsift.store.store import Store
from kvsift.store.uncut import UncutKV

STORE_PASS = 4 * SEGMENT_TOKENS
"""The tokens in each forward pass of a prompt that is too long to prefill at once."""


class Scope(NamedTuple):
    """What a model's segments are named by, as the model now is."""

    digest: str
    layout: SegmentLayout


def scope_of(setup: PrefillSetup, store: Store) -> Scope:
    runner = setup.runner
    return Scope(store_scope(runner.model, store.is_lasting), layout_of(layer_specs(runner)))


def uncut_kv(setup: PrefillSetup, ids: list[int], use: StoreUse, scope: Scope) -> UncutKV:
    names = [scope.digest, setup.context.crosses_rope_switch(0, len(ids)), use.salt]
    return UncutKV(use.store, names, scope.layout, ids, use.wants_verifier)


class Recall:
    """One batch's use of the store. It reads the model, so make it before any patches."""

    def __init__(self, setup: PrefillSetup, prefills: list[Prefill], sizes: Sizes | None) -> None:
        self._setup, self._sizes = setup, sizes
        stores = {use.store for use in map(self._use_of, prefills) if use is not None}
        self._scopes = {store: scope_of(setup, store) for store in stores}

    def open(self, prefill: Prefill) -> None:
        """Finds a prompt's segments. Call it at the prompt's turn, to find the batch's too."""
        if (use := self._use_of(prefill)) is None:
            return
        ids, policy = prefill.job.prompt.ids, prefill.schedule.policy
        prefill.uncut = uncut_kv(self._setup, ids, use, self._scopes[use.store])
        prefill.uncut.look_up(prefill.pause)
        if policy.scorer is None or len(ids) <= STORE_PASS or (sizes := self._sizes) is None:
            return
        free = free_bytes(self._setup.runner.device)
        if free is not None and sizes.footprint(policy, len(ids)).peak > SAFE_SHARE * free:
            prefill.store_pass = STORE_PASS

    def result(self, prefill: Prefill, sequence: Any, to_blocks: ToBlocks) -> Extended:
        """Returns a finished prefill's result, with its verifier if it wants one."""
        uncut, job, recalled, verifier = prefill.uncut, prefill.job, prefill.recalled_tokens, None
        wants_verifier = job.store and job.store.wants_verifier and not job.prompt.is_partial
        if wants_verifier and uncut is not None and not uncut.has_gap:
            verifier = PagedVerifier(self._setup, uncut, job.prompt.ids, sequence.state, to_blocks)
        if prefill.trims_heap:
            trim_heap()
            sequence.trims_heap = True
        return Extended(sequence, prefill.output, prefill.activations, recalled, verifier)

    def _use_of(self, prefill: Prefill) -> StoreUse | None:
        job = prefill.job
        return job.store if uses_store(job, prefill.schedule.policy, self._setup.context) else None
