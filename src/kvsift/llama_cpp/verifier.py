"""llama.cpp's full cache. It cannot attend one layer at a time, so this takes a whole context."""

import copy
import weakref
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.engine.verifier import MOST_VERIFIED, Verifier
from kvsift.eviction.evictor import Evictor
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorers import Trail
from kvsift.llama_cpp import stored
from kvsift.llama_cpp.cut import cut
from kvsift.llama_cpp.layouts import Packing, State
from kvsift.llama_cpp.prefill import PrefillSetup
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.llama_cpp.workspace import TILE, Attended, Listeners, Workspace
from kvsift.store.uncut import UncutKV

_ROOM = 1024  # A context has cells for this many more tokens, and is then opened again.


class Turns:
    """Lets an engine's verifiers take turns, so that only one full cache is in memory."""

    def __init__(self) -> None:
        self.holder: Callable[[], LlamaVerifier | None] = lambda: None


class LlamaVerifier(Verifier):
    def __init__(
        self,
        setup: PrefillSetup,
        uncut: UncutKV,
        ids: list[int],
        checkpoint: State,
        blank: Callable[[CutSchedule], LlamaSequence],
        turns: Turns,
    ) -> None:
        self._setup, self._uncut, self._blank, self._turns = setup, uncut, blank, turns
        self._ids, self._checkpoint = ids, checkpoint
        self._before_pass = len(ids), checkpoint
        self._loaded: tuple[Workspace, LlamaSequence] | None = None
        self._queries: dict[int, Tensor] = {}
        """Each layer's latest queries. The last belongs to the last token."""

    @property
    def length(self) -> int:
        return len(self._ids)

    def run(self, tokens: list[int]) -> Tensor:
        start, logits = self.length, list[Tensor]()
        workspace, sequence = self._load(start + len(tokens))

        def keep_queries(attended: Attended) -> None:
            if not attended.reader:
                earlier = self._queries.get(attended.layer, attended.queries[:, :, :0])
                latest = earlier[:, :, -Trail.window :], attended.queries
                self._queries[attended.layer] = torch.cat(latest, dim=2)

        listeners = Listeners(keep_queries, 0, lambda _, rows: logits.append(rows), start)
        workspace.run(tokens, start, listeners, unreported=len(tokens))
        self._before_pass, self._ids = (start, self._checkpoint), self._ids + tokens
        if sequence.geometry.fixed_bytes:
            self._checkpoint = workspace.checkpoint()
        return torch.cat(logits)

    def rewind(self, length: int) -> None:
        if length == self.length:
            return
        (workspace, sequence), again = self._load(self.length), list[int]()
        if (
            sequence.geometry.fixed_bytes
        ):  # Those layers go back to the pass's start, and run again.
            start, self._checkpoint = self._before_pass
            again, length = self._ids[start:length], start
        workspace.context.rewind(0, length, self._checkpoint)
        dropped, self._ids = self.length - length, self._ids[:length]
        self._queries = {layer: q[:, :, :-dropped] for layer, q in self._queries.items()}
        if again:
            self.run(again)

    def select(self, policy: Policy, kept: int, answer_tokens: int) -> LlamaSequence:
        (workspace, _), specs = self._load(self.length), self._setup.specs
        sequence = self._blank(schedule := CutSchedule(policy))
        sequence.tokens, sequence.checkpoint = list(self._ids), self._checkpoint
        sequence.stats = [{"window": self._queries[layer]} for layer in range(len(specs))]
        evictor = Evictor(schedule, specs, [Snapshot(self._ids, self.length, [])], [kept])
        cut(sequence, workspace.rows, evictor)
        sequence.stats = []
        sequence.end_prefill(answer_tokens)
        return sequence

    def fork(self) -> Self:
        fork = copy.copy(self)
        vars(fork).update(_uncut=self._uncut.fork(), _queries={})
        return fork

    def unload(self) -> None:
        """Frees the context, once the tokens that only it holds have been copied out."""
        if self._loaded is not None:
            stored.record(self._uncut, self._loaded[0].rows, self.length)
            self._loaded = None

    def _load(self, length: int) -> tuple[Workspace, LlamaSequence]:
        """Returns a context that holds this cache, and has room for `length` tokens."""
        if self._loaded is not None and length <= self._loaded[0].context.spec.cells:
            return self._loaded
        if (holder := self._turns.holder()) is not None:
            holder.unload()
        runner, sequence = self._setup.runner, self._blank(CutSchedule(KEEP_ALL))
        packing = Packing(
            1, runner.flash_attention(sequence.geometry, MOST_VERIFIED < TILE) is False
        )
        stored.fill(sequence, self._uncut, self._ids, self._checkpoint, packing)
        workspace = Workspace(runner, sequence, length + _ROOM, MOST_VERIFIED, MOST_VERIFIED, None)
        self._loaded, self._turns.holder = (workspace, sequence), weakref.ref(self)
        return self._loaded
