"""A sequence of the llama.cpp engine. Its cache is in a decoding context, or in host memory."""

import copy
import sys
import weakref
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kvsift.engine.sequence import Sequence
from kvsift.eviction.query_stats import QueryStats
from kvsift.eviction.schedule import CutSchedule
from kvsift.io.texts import common_prefix
from kvsift.llama_cpp.context import LlamaContext
from kvsift.llama_cpp.layouts import State
from kvsift.llama_cpp.probe import Geometry
from kvsift.models.runner import Output

_FIRST_ROOM = 256  # A context has room for at least this many steps, if the answer may take them.


class Kept(NamedTuple):
    """What the last cut left. Every token after it is held too.

    A cell holds another token in each head, since keys are stored rotated. llama.cpp is told that
    the cells have the positions just before `length`, so the true ones are recorded here.
    """

    length: int = 0
    positions: tuple[Tensor, ...] = ()
    """Each global layer's [heads, kept], int32."""
    replayed: tuple[Tensor, ...] = ()
    """If a replay scored the cut, each layer's [heads, kept, 2] scores."""

    @property
    def tokens(self) -> int:
        return self.positions[0].shape[1] if self.positions else 0


class StepQueries(NamedTuple):
    """The queries of one token of a decode step."""

    layers: list[Tensor]
    """Each layer's [query heads, rows, dim], for the whole batch."""
    row: int


class SharedContext:
    """A context that sequences decode in. They own it, so it is freed when the last one leaves."""

    def __init__(self, context: LlamaContext) -> None:
        self.context = context
        self.sequences = weakref.WeakValueDictionary[int, LlamaSequence]()
        self._filled: set[int] = set()

    def free_slots(self) -> list[int]:
        """Returns the slots that hold no live sequence, and empties those that did."""
        free = [slot for slot in range(self.context.spec.slots) if slot not in self.sequences]
        for slot in self._filled.intersection(free):
            self.context.clear(slot)
        self._filled.difference_update(free)
        return free

    def take(self, slot: int, sequence: "LlamaSequence") -> None:
        self._filled.add(slot)
        self.sequences[slot], sequence.place, sequence.state = sequence, (self, slot), None


class LlamaSequence(Sequence):
    is_lost = False
    """Whether a failed step has left its sliding or recurrent layers a token ahead."""

    def __init__(
        self, geometry: Geometry, lock: AbstractContextManager[object], schedule: CutSchedule
    ) -> None:
        self.geometry, self.schedule, self._lock = geometry, schedule, lock
        self.tokens: list[int] = []
        self.prefilled, self.kept = 0, Kept()
        self.pinned: tuple[range, ...] = ()
        self.place: tuple[SharedContext, int] | None = None
        """The context and the slot that hold its cache, if one does."""
        self.state: State | None = None
        """Its cache otherwise. After `truncate`, that holds more tokens than the sequence."""
        self.checkpoint: State | None = None
        """The sliding and recurrent layers' state at `prefilled`, which they can go back to."""
        self.next_cut = sys.maxsize
        self.stats: list[QueryStats] = []
        """Each global layer's queries, for a later cut that has no forward pass of its own."""
        self.answer_queries: tuple[StepQueries, ...] = ()
        """The queries of the first tokens after `prefilled`, if their steps were watched."""
        self.turn_start = 0
        """How many tokens were held before those that `stats` describes."""
        self.output = Output(torch.empty(1, 0, 0))
        """A partial prompt's last logits."""

    @property
    def ids(self) -> list[int]:
        return self.tokens

    @property
    def held(self) -> int:
        """The tokens in each head of the global layers."""
        return self.length - self.kept.length + self.kept.tokens

    @property
    def cache_bytes(self) -> int:
        return self.held * sum(self.geometry.layer_bytes)

    @property
    def nbytes(self) -> int:
        return self.cache_bytes + self.geometry.fixed_bytes

    @property
    def cells_needed(self) -> int:
        """The fewest cells that take the next token, or the rest of a prompt that stays whole."""
        return self.geometry.cells_for(self.held, self.length) + max(1, self._unread)

    @property
    def cells_wanted(self) -> int:
        """The cells that a new context should have for this sequence."""
        steps = min(self.final_length, self.next_cut) - self.length
        room = max(1, min(steps, self._unread + max(_FIRST_ROOM, self.held // 4)))
        return self.geometry.cells_for(self.held, self.length) + room

    @property
    def _unread(self) -> int:
        return max(0, self.prefilled - self.length)

    def positions(self, layer: int, guide: int = 0) -> Tensor:
        """Returns each head's [heads, cells] positions, with those of a guide after the end."""
        later = torch.arange(self.kept.length, self.length + guide, dtype=torch.int32)
        later = later.expand(self.geometry.layers[layer].heads, -1)
        return torch.cat([*self.kept.positions[layer : layer + 1], later], dim=1)

    def kept_by_a_cut(self, length: int | None = None) -> int:
        """Returns how many tokens the next cut keeps, if it comes now or at `length`."""
        if self.is_wide:
            return self.schedule.late_cut(self.prefilled, length or self.length).kept
        return self.schedule.kept(length or self.length)

    def end_prefill(self, answer_tokens: int) -> None:
        self.prefilled, self.final_length = self.length, self.length + answer_tokens
        cut, self.answer_queries = self.schedule.next_cut(self.prefilled, self.is_wide), ()
        self.next_cut = cut.length if cut else sys.maxsize

    def append(self, ids: list[int], queries: StepQueries | None) -> None:
        """Adds the tokens that a pass has just put in the cache."""
        answered = self.length - self.prefilled
        self.answer_queries = self.answer_queries[:answered]  # The rest were truncated or undone.
        if queries is not None and len(self.answer_queries) == answered:
            self.answer_queries += (queries,)
        self.tokens += ids

    def answer_stats(self, start: int) -> list[QueryStats] | None:
        """Returns each layer's queries from `start` on, or None unless all were watched."""
        steps = self.answer_queries[start - self.prefilled : self.length - self.prefilled]
        if not steps or len(steps) < self.length - start:
            return None
        stats = []
        for index, layer in enumerate(self.geometry.layers):
            queries = torch.stack([step.layers[index][:, step.row] for step in steps], dim=1)
            stats.append({"window": queries.unflatten(0, (layer.heads, -1))})
        return stats

    def reusable_prefix(self, ids: list[int]) -> int:
        shared = common_prefix(self.tokens, ids)
        return self.resumable(shared) if self.can_be_continued and shared >= self.prefilled else 0

    def resumable(self, length: int) -> int:
        """Returns `length`, or the last prefill's if some layers cannot go back to it."""
        return self.prefilled if self.geometry.fixed_bytes and length < self.length else length

    def fork(self) -> Self:
        with self._lock:
            if self.place is not None:
                shared, slot = self.place
                if shared.context.spec.is_unified and (free := shared.free_slots()):
                    shared.context.share(slot, free[0])
                    shared.take(free[0], fork := copy.copy(self))
                    fork.tokens = self.tokens[:]
                    return fork
            return self.on_host()

    def on_host(self, length: int | None = None) -> Self:
        """Returns a copy in host memory, as it was at a `resumable` length."""
        fork = copy.copy(self)
        if self.place is not None and self.tokens:
            with self._lock:
                fork.state = self.place[0].context.state(self.place[1])
        fork.place, fork.tokens = None, self.tokens[:length]
        return fork

    def park(self) -> None:
        """Moves the cache out of its context, to host memory."""
        if self.place is not None:
            self.state = self.on_host().state
            self._leave()

    def enter(self, shared: SharedContext, slot: int) -> None:
        self.restore_to(shared.context, slot)
        shared.take(slot, self)

    def restore_to(self, context: LlamaContext, slot: int) -> None:
        if self.state is not None:
            context.restore(slot, self.state)
            context.rewind(slot, self.length, self.checkpoint)

    def rewind(self, length: int) -> bool:
        if not self.geometry.fixed_bytes:
            with self._lock:
                self.undo_step(length)
        return not self.geometry.fixed_bytes

    def truncate(self, length: int) -> None:
        assert self.resumable(length) == length
        with self._lock:
            self.tokens, self.final_length = self.tokens[:length], 0
            if self.place is not None:
                self.place[0].context.rewind(self.place[1], length, self.checkpoint)

    def undo_step(self, length: int) -> None:
        """Goes back to `length` after a step that failed, if its layers can."""
        if self.geometry.fixed_bytes:
            self.is_lost = self.is_lost or self.length > length
        elif self.place is not None:
            self.place[0].context.rewind(self.place[1], length, None)
        self.tokens = self.tokens[:length]

    def become(self, other: "LlamaSequence") -> None:
        """Takes over the cache of a copy of this sequence that has been cut."""
        can_be_continued = self.can_be_continued and not self.is_wide
        self._leave()
        unchanged = {"can_be_continued": can_be_continued, "final_length": self.final_length}
        vars(self).update(vars(other) | unchanged)

    def _leave(self) -> None:
        if self.place is not None:
            del self.place[0].sequences[self.place[1]]
            self.place = None
