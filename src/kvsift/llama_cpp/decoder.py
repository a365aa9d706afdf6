"""Runs batches of sequences in one context, which is made again when they outgrow it."""

import weakref
from collections.abc import Callable
from functools import partial

from torch import Tensor

from kvsift.llama_cpp.context import BATCH_TOKENS, MOST_SLOTS, ContextSpec, NoRoomError, Token
from kvsift.llama_cpp.layouts import Node
from kvsift.llama_cpp.memory import with_spare
from kvsift.llama_cpp.probe import Geometry
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.sequence import LlamaSequence, SharedContext, StepQueries

_SLOTS_FOR_FORKS = 16  # A slot costs almost nothing, unless it has sliding or recurrent state.
_SMALL_CONTEXT = 4096  # A context of this many cells is not worth shrinking.


class Decoder:
    """A unified context shares cells between forks, and also prefills prompts that stay whole.

    Without flash attention, each row of a unified context would attend over all the rows' cells.
    So that setting, which is the faster for a CPU's decode step, gives each sequence a stream.
    """

    def __init__(
        self,
        runner: Runner,
        geometry: Geometry,
        is_unified: bool,
        reclaim: Callable[[], bool],
        stays_open: bool,
        is_watched: bool,
    ) -> None:
        """A context that `stays_open` neither shrinks nor goes with its last sequence.

        One that `is_watched` gives each sequence the queries of its steps, and is a little slower.
        """
        self._runner, self._geometry, self._is_unified = runner, geometry, is_unified
        self._reclaim, self._stays_open, self._is_watched = reclaim, stays_open, is_watched
        self._kept_open: SharedContext | None = None
        self._shared: Callable[[], SharedContext | None] = lambda: None

    def run(
        self, sequences: list[LlamaSequence], rows: list[list[int]], has_logits: bool = True
    ) -> Tensor:
        """Appends each row to its sequence. Returns each one's last logits, [rows, vocabulary]."""
        if self._fits(sequences):
            try:
                return self._run(sequences, rows, has_logits)
            except NoRoomError:
                pass  # The error's traceback holds the old context until this block ends.
        shared = self._reopened(sequences)
        self._shared, self._kept_open = weakref.ref(shared), shared if self._stays_open else None
        return self._run(sequences, rows, has_logits)

    def _run(
        self, sequences: list[LlamaSequence], rows: list[list[int]], has_logits: bool
    ) -> Tensor:
        slots = self._slots(sequences)
        # llama.cpp takes streams in one pass only if they are in order.
        order = sorted(range(len(slots)), key=slots.__getitem__)
        tokens = [
            Token(id, sequences[row].length + n, slots[row], has_logits and n == len(rows[row]) - 1)
            for row in order
            for n, id in enumerate(rows[row])
        ]
        shared = self._shared()
        assert shared is not None
        queries: list[Tensor] = []
        watch = partial(_watch_queries, queries) if self._is_watched else None
        logits = shared.context.run(tokens, watch, is_step=len(tokens) == len(rows))
        # If llama.cpp divides a pass, each layer attends more than once.
        has_queries = self._is_watched and len(queries) == len(self._geometry.layers)
        for place, row in enumerate(order):
            sequences[row].append(rows[row], StepQueries(queries, place) if has_queries else None)
        is_in_order = not has_logits or order == sorted(order)
        return logits if is_in_order else logits[list(map(order.index, range(len(order))))]

    def _slots(self, sequences: list[LlamaSequence]) -> list[int]:
        """Brings the sequences into the context, and returns their slots."""
        shared = self._shared()
        assert shared is not None
        # A gap between two streams would divide the pass too.
        usable = shared.context.spec.slots if self._is_unified else len(sequences)
        arriving = [
            s for s in sequences if not s.place or s.place[0] is not shared or s.place[1] >= usable
        ]
        if arriving:
            for sequence in arriving:
                sequence.park()
            idle = [
                s for slot, s in shared.sequences.items() if slot < usable and s not in sequences
            ]
            while len(free := [n for n in shared.free_slots() if n < usable]) < len(arriving):
                idle.pop(0).park()
            for sequence, slot in zip(arriving, free, strict=False):
                sequence.enter(shared, slot)
        return [sequence.place[1] for sequence in sequences if sequence.place]

    def _active(self, sequences: list[LlamaSequence]) -> list[LlamaSequence]:
        """Returns the batch, and any others in a unified context that have more to do."""
        shared = self._shared()
        others = shared.sequences.values() if shared and self._is_unified else ()
        return [*{*sequences, *(s for s in others if s.length < s.final_length)}]

    def _fits(self, sequences: list[LlamaSequence]) -> bool:
        """Returns whether the context may suit the batch. Only a pass shows if shared cells do."""
        if (shared := self._shared()) is None:
            return False
        spec, needed = shared.context.spec, max(sequence.cells_needed for sequence in sequences)
        if len(sequences) > spec.slots or needed > spec.cells:
            return False
        cells = spec.cells * spec.packing.streams
        if self._stays_open or cells <= _SMALL_CONTEXT:
            return True
        return cells <= 4 * sum(sequence.cells_wanted for sequence in self._active(sequences))

    def _reopened(self, sequences: list[LlamaSequence]) -> SharedContext:
        """Frees the context, and opens one that fits the batch."""
        geometry, active = self._geometry, self._active(sequences)
        self._park_all()
        wanted, slots = [s.cells_wanted for s in active], 1 << (len(active) - 1).bit_length()
        if self._is_unified:
            slots = max(2 * slots, 0 if geometry.fixed_bytes else _SLOTS_FOR_FORKS)
        slots = min(slots, MOST_SLOTS)
        spec = ContextSpec(
            cells=with_spare(sum(wanted) if self._is_unified else max(wanted)),
            type=geometry.type,
            flash_attention=self._runner.flash_attention(geometry, not self._is_unified),
            slots=slots,
            is_unified=self._is_unified,
            batch_tokens=BATCH_TOKENS if self._is_unified else slots,
            is_watched=self._is_watched,
        )
        return SharedContext(self._runner.open(spec, geometry, self._reclaim))

    def _park_all(self) -> None:
        shared, self._kept_open = self._shared(), None
        if shared is not None:
            for sequence in list(shared.sequences.values()):
                sequence.park()


def _watch_queries(queries: list[Tensor], node: Node) -> Callable[[], None] | None:
    return (lambda: queries.append(node.queries())) if node.is_attention else None
