"""The paged engine's full cache, which stays in the store but for its last few hundred tokens."""

from collections.abc import Callable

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
from kvsift.paged.stored import StoredPass, read_layer
from kvsift.store.segments import SEGMENT_TOKENS
from kvsift.store.uncut import UncutKV

ToBlocks = Callable[[list[Snapshot], list[Policy], list[int]], list[PagedSequence]]


class PagedVerifier(Verifier[RecurrentState]):
    def __init__(
        self,
        setup: PrefillSetup,
        uncut: UncutKV,
        ids: list[int],
        state: RecurrentState,
        to_blocks: ToBlocks,
    ) -> None:
        super().__init__(uncut, ids, state, has_state=bool(state))
        self._setup, self._to_blocks = setup, to_blocks
        self._params: dict[int, AttentionParams] = {}  # They are the same in every fork and pass.

    def select(self, policy: Policy, kept: int, answer_tokens: int) -> PagedSequence:
        uncut, specs = self._uncut, self._setup.specs
        row = Snapshot(self._ids, self.length, [], state=self._state)
        trim_heap()  # The last selection's holes in the heap would add to this one's peak.
        with self._setup.runner.prefilling():
            evictor = Evictor(CutSchedule(policy), specs, [row], [kept])
            for layer, spec in enumerate(specs):
                params, tail = self._params[layer], uncut.tails[layer]
                kv = read_layer(
                    uncut, layer, spec, uncut.stored_tokens, *tail, queries=Trail.window
                )
                counts, stats = (kv.tokens,) * spec.heads, {"window": self._queries[layer]}
                evictor.add(layer, PrefilledLayer(kv, counts, params, stats))
                del kv
            return self._to_blocks(finish_all([evictor]), [policy], [answer_tokens])[0]

    def _forward(self, tokens: list[int]) -> tuple[Tensor, RecurrentState]:
        runner, uncut, start, count = self._setup.runner, self._uncut, self.length, len(tokens)

        def keep_tail(layer: int, keys: Tensor, values: Tensor) -> None:
            uncut.tails[layer] = keys, values

        def keep_queries(layer: int, queries: Tensor, params: AttentionParams) -> None:
            if self._selects:
                self._keep_queries(layer, queries)
                self._params[layer] = params

        with runner.prefilling():
            if start >= uncut.stored_tokens + SEGMENT_TOKENS:  # A long answer goes to disk too.
                uncut.record_all(uncut.tails.__getitem__, start)
            handler = StoredPass(uncut, self._setup.specs, start, keep_tail, keep_queries)
            output, state = runner.continue_row(handler, tokens, start, self._state, count, count)
        return output.logits[0, -count:], state

    def _truncate(self, length: int, state: RecurrentState) -> None:
        dropped, tails = self.length - length, self._uncut.tails
        for layer, (keys, values) in tails.items():
            tails[layer] = keys[:, :-dropped], values[:, :-dropped]
