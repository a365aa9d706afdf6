"""The paged engine's full cache, which stays in the store but for its last few hundred tokens."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.snapshot import RecurrentState, Snapshot
from kvsift.engine.verifier import Verifier
from kvsift.eviction.evictor import Evictor, PrefilledLayer, finish_all
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorers import Trail
from kvsift.models.free_memory import trim_heap
from kvsift.paged.prefill import PrefillSetup
from kvsift.paged.sequence import PagedSequence
from kvsift.paged.stored import StoredPass, read_layer, run_pass
from kvsift.store.segments import SEGMENT_TOKENS
from kvsift.store.uncut import UncutKV

ToBlocks = Callable[[list[Snapshot], list[Policy], list[int]], list[PagedSequence]]


class PagedVerifier(Verifier):
    def __init__(
        self,
        setup: PrefillSetup,
        uncut: UncutKV,
        ids: list[int],
        state: RecurrentState,
        to_blocks: ToBlocks,
    ) -> None:
        self._setup, self._uncut, self._to_blocks = setup, uncut, to_blocks
        self._ids, self._state = ids, state
        self._before_pass = len(ids), state
        self._queries: dict[int, tuple[Tensor, AttentionParams]] = {}
        """Each layer's latest queries. The last belongs to the last token."""

    @property
    def length(self) -> int:
        return len(self._ids)

    def run(self, tokens: list[int]) -> Tensor:
        runner, uncut, start = self._setup.runner, self._uncut, self.length

        def keep_tail(layer: int, keys: Tensor, values: Tensor) -> None:
            uncut.tails[layer] = keys, values

        with runner.prefilling():
            if start >= uncut.stored_tokens + SEGMENT_TOKENS:  # A long answer goes to disk too.
                for layer, tail in sorted(uncut.tails.items()):
                    uncut.record(layer, *tail, start)
            handler = StoredPass(uncut, self._setup.specs, start, keep_tail)
            handler.queries, self._before_pass = {}, (start, self._state)
            logits, self._state = run_pass(runner, handler, tokens, start, self._state, len(tokens))
            for layer, (queries, params) in handler.queries.items():
                earlier = self._queries.get(layer, (queries[:, :, :0],))[0][:, :, -Trail.window :]
                self._queries[layer] = torch.cat([earlier, queries], dim=2), params
        self._ids = self._ids + tokens
        return logits

    def rewind(self, length: int) -> None:
        if length == self.length:
            return
        again: list[int] = []
        if self._state:  # Recurrent layers go back to the start of the pass, and run again.
            start, self._state = self._before_pass
            again, length = self._ids[start:length], start
        dropped, self._ids, tails = self.length - length, self._ids[:length], self._uncut.tails
        for layer, (keys, values) in tails.items():
            queries, params = self._queries[layer]
            tails[layer] = keys[:, :-dropped], values[:, :-dropped]
            self._queries[layer] = queries[:, :, :-dropped], params
        if again:
            self.run(again)

    def select(self, policy: Policy, kept: int, answer_tokens: int) -> PagedSequence:
        uncut, specs = self._uncut, self._setup.specs
        row = Snapshot(self._ids, self.length, [], state=self._state)
        trim_heap()  # The last selection's holes in the heap would add to this one's peak.
        with self._setup.runner.prefilling():
            evictor = Evictor(CutSchedule(policy), specs, [row], [kept])
            for layer, spec in enumerate(specs):
                (queries, params), tail = self._queries[layer], uncut.tails[layer]
                kv = read_layer(
                    uncut, layer, spec, uncut.stored_tokens, *tail, queries=Trail.window
                )
                counts = (kv.tokens,) * spec.heads
                evictor.add(layer, PrefilledLayer(kv, counts, params, {"window": queries}))
                del kv
            return self._to_blocks(finish_all([evictor]), [policy], [answer_tokens])[0]

    def fork(self) -> Self:
        fork = copy.copy(self)
        vars(fork).update(_uncut=self._uncut.fork(), _queries={})
        return fork
