"""One layer's storage, for a whole batch.

A lane is one KV head of one row. PackedKV lie end to end in one pool, each at its own length, so a
short one is never padded to the longest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.packed import PackedKV, Pool

PAGE = 16
EMPTY = torch.iinfo(torch.int32).max  # Later than any query, so the causal mask hides it.


class Run(NamedTuple):
    """Neighbouring lanes of one length, as fused attention takes them."""

    keys: Tensor  # [lanes, 1, slots, dim]
    values: Tensor  # [lanes, 1, slots, dim]
    mask: Tensor  # [lanes, 1, 1, slots], to add to the logits


@dataclass(eq=False)
class Runs:
    shapes: tuple[tuple[int, int], ...]
    """Of each run: how many lanes, and how long."""
    mask: Tensor | None = None
    """[slots]. It and its views are kept from step to step, where they stay true."""
    views: Sequence[Run] = ()


class PageTable(NamedTuple):
    owners: Tensor  # [pages]: the lane that each page belongs to
    pages: Tensor  # [lanes, most pages]: each lane's pages, padded with page 0
    padding: Tensor  # [lanes, most pages], bool
    runs: Runs


class Pages(NamedTuple):
    """The pool as a decode step sees it. PackedKV of one length are one page each, with no table."""

    keys: Tensor  # [pages, slots, dim]
    values: Tensor  # [pages, slots, dim]
    positions: Tensor  # [pages, slots]
    offsets: Tensor  # [lanes]: a new token's slot in the pool, less its position
    table: PageTable | None

    @property
    def mask_bytes(self) -> int:
        mask = self.table.runs.mask if self.table else None
        return 0 if mask is None else mask.nbytes


class Slots:
    def __init__(self, rows: Sequence[PackedKV], room: int = 0) -> None:
        """Copy `rows` in, with at least `room` free slots in each lane."""
        self._heads = len(rows[0].counts)
        self._capacities = [
            math.ceil((count + room) / PAGE) * PAGE if room else count
            for row in rows
            for count in row.counts
        ]
        *self._starts, size = accumulate(self._capacities, initial=0)
        keys, values, positions = rows[0].pool
        # Zeros, since a masked slot is still multiplied, and must not hold a NaN.
        self._pool = Pool(
            keys.new_zeros(size, keys.shape[-1]),
            values.new_zeros(size, values.shape[-1]),
            positions.new_full((size,), EMPTY),
        )
        for index, row in enumerate(rows):
            self.row(index, row.counts).fill(row)

    @property
    def kv_bytes(self) -> int:
        return sum(part.untyped_storage().nbytes() for part in self._pool[:2])

    @property
    def position_bytes(self) -> int:
        return self._pool[2].untyped_storage().nbytes()

    def row(self, index: int, counts: tuple[int, ...]) -> PackedKV:
        """A view of the first slots of each of a row's lanes."""
        starts = self._starts[index * self._heads : (index + 1) * self._heads]
        return PackedKV(self._pool, tuple(starts), counts)

    def permute(self, order: Sequence[int]) -> None:
        """Move rows of equal capacities among each other, in place."""
        firsts = range(0, len(self._capacities), self._heads)
        sizes = [sum(self._capacities[first : first + self._heads]) for first in firsts]
        for part in self._pool:
            rows = part.split(sizes)
            part.copy_(torch.cat([rows[index] for index in order]))

    def pages(self, evicted: Sequence[int]) -> Pages:
        """`evicted` counts, for each lane, the tokens seen that it no longer holds."""
        device = self._pool[0].device
        capacities = torch.tensor(self._capacities)
        starts = torch.tensor(self._starts)
        offsets = starts - torch.tensor(evicted)
        size, table = self._capacities[0], None
        if len(set(self._capacities)) > 1:
            size, counts = PAGE, capacities // PAGE
            nth = torch.arange(int(counts.max()))
            padding = nth >= counts[:, None]
            pages = (starts[:, None] // PAGE + nth).masked_fill(padding, 0)
            owners = torch.repeat_interleave(counts)
            runs = tuple((len(list(same)), slots) for slots, same in groupby(self._capacities))
            table = PageTable(owners.to(device), pages.to(device), padding.to(device), Runs(runs))
        keys, values, positions = (part.unflatten(0, (-1, size)).detach() for part in self._pool)
        return Pages(keys, values, positions, offsets.to(device), table)
