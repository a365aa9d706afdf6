"""llama.cpp's full cache. It cannot attend one layer at a time, so this takes a whole context."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.engine.verifier import Verifier
from kvsift.eviction.evictor import Evictor
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.llama_cpp import stored
from kvsift.llama_cpp.cut import cut
from kvsift.llama_cpp.layouts import Packing, State
from kvsift.llama_cpp.prefill import PrefillSetup
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.llama_cpp.workspace import TILE, Attended, Listeners, Workspace
from kvsift.store.uncut import UncutKV

_ROOM = 1024  # A context has cells for this many more tokens, and is then opened again.
# From a tile of queries on, llama.cpp's flash attention on a CPU rounds otherwise than in a decode
# step, by enough to change tokens. So a longer pass runs in smaller batches.
_BATCH_TOKENS = TILE // 2


class Turns:
    """Lets an engine's verifiers take turns, so that only one full cache is in memory."""

    def __init__(self) -> None:
        self.holder: Callable[[], LlamaVerifier | None] = lambda: None


class LlamaVerifier(Verifier[State]):
    def __init__(
        self,
        setup: PrefillSetup,
        uncut: UncutKV,
        prefilled: LlamaSequence,
        blank: Callable[[CutSchedule], LlamaSequence],
        turns: Turns,
    ) -> None:
        assert prefilled.checkpoint is not None
        has_state = prefilled.geometry.fixed_bytes > 0
        super().__init__(uncut, list(prefilled.ids), prefilled.checkpoint, has_state)
        self._setup, self._blank, self._turns = setup, blank, turns
        self._loaded: tuple[Workspace, LlamaSequence] | None = None

    def select(self, policy: Policy, kept: int, answer_tokens: int) -> LlamaSequence:
        (workspace, _), specs = self._load(self.length), self._setup.specs
        sequence = self._blank(schedule := CutSchedule(policy))
        sequence.tokens, sequence.checkpoint = list(self._ids), self._state
        sequence.stats = [{"window": self._queries[layer]} for layer in range(len(specs))]
        evictor = Evictor(schedule, specs, [Snapshot(self._ids, self.length, [])], [kept])
        cut(sequence, workspace.rows, evictor)
        sequence.stats = []
        sequence.end_prefill(answer_tokens)
        return sequence

    def unload(self) -> None:
        """Frees the context, once the tokens that only it holds have been copied out."""
        if self._loaded is not None:
            stored.record(self._uncut, self._loaded[0].rows, self.length)
            self._loaded = None

    def _forward(self, tokens: list[int]) -> tuple[Tensor, State]:
        start, logits = self.length, list[Tensor]()
        workspace, _ = self._load(start + len(tokens))

        def keep_queries(attended: Attended) -> None:
            if not attended.reader:
                self._keep_queries(attended.layer, attended.queries)

        on_attention = keep_queries if self._selects else None
        listeners = Listeners(on_attention, 0, lambda _, rows: logits.append(rows), start)
        workspace.run(tokens, start, listeners, unreported=len(tokens))
        return torch.cat(logits), workspace.checkpoint() if self._has_state else self._state

    def _truncate(self, length: int, state: State) -> None:
        self._load(self.length)[0].context.rewind(0, length, state)

    def _load(self, length: int) -> tuple[Workspace, LlamaSequence]:
        """Returns a context that holds this cache, and has room for `length` tokens."""
        if self._loaded is not None and length <= self._loaded[0].context.spec.cells:
            return self._loaded
        if (holder := self._turns.holder()) is not None:
            holder.unload()
        runner, sequence = self._setup.runner, self._blank(CutSchedule(KEEP_ALL))
        # Flash attention stays as a full cache decodes with it. Off is faster, but changes tokens.
        flash_attention = runner.flash_attention(sequence.geometry, has_few_queries=False)
        packing = Packing(1, flash_attention is False)
        stored.fill(sequence, self._uncut, self._ids, self._state, packing)
        cells = length + _ROOM
        workspace = Workspace(
            runner, sequence, cells, _BATCH_TOKENS, _BATCH_TOKENS, flash_attention
        )
        self._loaded, self._turns.holder = (workspace, sequence), weakref.ref(self)
        return self._loaded
