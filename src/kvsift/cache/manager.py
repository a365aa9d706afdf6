"""Every layer's slots for a batch, with the tokens that each row has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.block_pool import Pages, Slots
from kvsift.cache.packed import PackedKV
from kvsift.cache.sequence import Row, common_length
from kvsift.errors import KvsiftError

RUNWAY_STEPS = 32


@dataclass(eq=False)
class Runway:
    """Storage that keeps its shapes and addresses for some decode steps."""

    layers: list[Pages]
    now: Tensor  # [rows], int32: the next token's position
    shifts: Tensor  # [rows], int32: how much less the model takes that to be
    steps_left: int
    replays: dict[object, Any] = field(default_factory=dict)
    """What a compiled step has prepared for these addresses. It goes when they do."""


class Store:
    def __init__(self, rows: Sequence[Row]) -> None:
        """Copy `rows` in at their exact size, emptying them layer by layer to keep the peak low."""
        self.seen = [len(row.ids) for row in rows]
        self.settled = [row.settled for row in rows]
        self.shifts = [row.shift for row in rows]
        self._replayed = [row.replayed for row in rows]
        self._ids = [list(row.ids) for row in rows]
        self._unrecorded: list[Tensor] = []  # Decoded tokens stay on the device until needed.
        self._evicted = [
            [[len(row.ids) - count for count in lanes.counts] for lanes in row.layers]
            for row in rows
        ]
        self._runway: Runway | None = None
        self._layers: list[Slots] = []
        distinct = {id(row): row for row in rows}.values()
        while rows and rows[0].layers:
            self._layers.append(Slots([row.layers[0] for row in rows]))
            for row in distinct:
                del row.layers[0]

    @property
    def kv_bytes(self) -> int:
        return sum(slots.kv_bytes for slots in self._layers)

    @property
    def position_bytes(self) -> int:
        scores = {id(layer): layer.nbytes for row in self._replayed for layer in row}
        positions = sum(slots.position_bytes for slots in self._layers)
        masks = sum(pages.mask_bytes for pages in self._runway.layers) if self._runway else 0
        return positions + masks + sum(scores.values())

    def held(self, row: int) -> float:
        """Tokens per head, on average over the layers."""
        evicted = mean(Fraction(sum(own), len(own)) for own in self._evicted[row])
        return float(self.seen[row] - evicted)

    def lanes(self, row: int, layer: int) -> PackedKV:
        counts = tuple(self.seen[row] - evicted for evicted in self._evicted[row][layer])
        return self._layers[layer].row(row, counts)

    def row(self, index: int) -> Row:
        """A view of one row."""
        self._record()
        layers = [self.lanes(index, layer) for layer in range(len(self._layers))]
        settled, shift = self.settled[index], self.shifts[index]
        return Row(self._ids[index], settled, layers, shift, self._replayed[index])

    def rows_for(self, batch: int) -> list[Row | None]:
        """What each row of a batch continues. `generate` repeats rows for beams and samples."""
        rows = len(self.seen)
        if rows and batch % rows:
            raise KvsiftError(f"The cache holds {rows} sequences, and cannot continue {batch}.")
        return [self.row(index * rows // batch) if rows else None for index in range(batch)]

    def longest_prefix(self, ids: list[int]) -> Row | None:
        """The row that covers most of `ids`, wound back to where they part, if it can be."""
        best = None
        for row in map(self.row, range(len(self.seen))):
            # The last token is always read, for its logits.
            shared = common_length(row.ids, ids[:-1])
            if shared >= row.settled and (best is None or shared > len(best.ids)):
                best = row.rewound(shared)
        return best

    def selected(self, order: Sequence[int]) -> "Store":
        """A copy that holds these rows, in this order."""
        return Store([self.row(index) for index in order])

    def reordered(self, order: Sequence[int]) -> "Store":
        """Like `selected`, but in place where the shapes allow, as they do between beams."""
        shapes = list(zip(self.seen, self.settled, self.shifts, self._evicted, strict=True))
        if [shapes[index] for index in order] != shapes:
            return self.selected(order)
        self._record()
        self._ids = [list(self._ids[index]) for index in order]
        self._replayed = [self._replayed[index] for index in order]
        for slots in self._layers:
            slots.permute(order)
        return self

    def runway(self, steps: int) -> Runway:
        """The storage for the next decode step, grown by `steps` slots if it is used up."""
        if self._runway is None or self._runway.steps_left == 0:
            self._runway = None  # Its views would keep the old storage alive.
            pages, rows = [], range(len(self.seen))
            for layer in range(len(self._layers)):
                self._layers[layer] = Slots([self.lanes(row, layer) for row in rows], steps)
                evicted = [count for row in rows for count in self._evicted[row][layer]]
                pages.append(self._layers[layer].pages(evicted))
            now, shifts = map(pages[0].positions.new_tensor, (self.seen, self.shifts))
            self._runway = Runway(pages, now, shifts, steps)
        return self._runway

    def advance(self, runway: Runway, tokens: Tensor) -> None:
        """Count the [rows, 1] tokens that a step wrote. Until then, the step can be run again."""
        self._runway = None  # If this is interrupted, the next step starts from the counts.
        self._unrecorded.append(tokens.clone())
        self.seen = [count + 1 for count in self.seen]
        runway.now += 1
        runway.steps_left -= 1
        self._runway = runway

    def _record(self) -> None:
        if self._unrecorded:
            decoded = torch.cat(self._unrecorded, dim=1).tolist()
            self._ids = [ids + new for ids, new in zip(self._ids, decoded, strict=True)]
            self._unrecorded = []
