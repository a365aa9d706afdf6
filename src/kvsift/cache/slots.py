"""One layer's storage, for a whole batch.

A lane is one KV head of one row. Lanes lie end to end in one pool, each at its own length, so a
short one is never padded to the longest.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.entries import Entries

PAGE = 16
EMPTY = torch.iinfo(torch.int32).max  # Later than any query, so the causal mask hides it.


class PageTable(NamedTuple):
    owners: Tensor  # [pages]: the lane that each page belongs to
    pages: Tensor  # [lanes, most pages]: each lane's pages, padded with page 0
    padding: Tensor  # [lanes, most pages], bool
    runs: tuple[tuple[int, int], ...]  # Of neighbouring lanes of one length: how many, how long.


class Pages(NamedTuple):
    """The pool as a decode step sees it. Lanes of one length are one page each, with no table."""

    keys: Tensor  # [pages, slots, dim]
    values: Tensor  # [pages, slots, dim]
    positions: Tensor  # [pages, slots]
    offsets: Tensor  # [lanes]: a new token's slot in the pool, less its position
    table: PageTable | None


class Slots:
    def __init__(self, rows: Sequence[Entries], room: int = 0) -> None:
        """Copy `rows` in, with at least `room` free slots in each lane."""
        self.heads = rows[0].keys.shape[0]
        self._capacities = [
            math.ceil((row.tokens + room) / PAGE) * PAGE if room else row.tokens for row in rows
        ]
        size = self.heads * sum(self._capacities)
        keys, values, positions = rows[0]
        # Zeros, since a masked slot is still multiplied, and must not hold a NaN.
        self._pool = (
            keys.new_zeros(size, keys.shape[-1]),
            values.new_zeros(size, values.shape[-1]),
            positions.new_full((size,), EMPTY),
        )
        for index, row in enumerate(rows):
            for target, source in zip(self.row(index, row.tokens), row, strict=True):
                target.copy_(source)

    @property
    def kv_bytes(self) -> int:
        return sum(part.untyped_storage().nbytes() for part in self._pool[:2])

    @property
    def position_bytes(self) -> int:
        return self._pool[2].untyped_storage().nbytes()

    def row(self, index: int, tokens: int) -> Entries:
        """A view of the first `tokens` slots of each of a row's lanes."""
        start = self.heads * sum(self._capacities[:index])
        stop = start + self.heads * self._capacities[index]
        lanes = (part[start:stop].unflatten(0, (self.heads, -1)) for part in self._pool)
        return Entries(*lanes).span(0, tokens)

    def permute(self, order: Sequence[int]) -> None:
        """Move rows of equal capacity among each other, in place."""
        sizes = [self.heads * capacity for capacity in self._capacities]
        for part in self._pool:
            rows = part.split(sizes)
            part.copy_(torch.cat([rows[index] for index in order]))

    def pages(self, evicted: Sequence[int]) -> Pages:
        """`evicted` counts, for each row, the tokens seen that this layer no longer holds."""
        device = self._pool[0].device
        capacities = torch.tensor(self._capacities).repeat_interleave(self.heads)
        starts = capacities.cumsum(0) - capacities
        offsets = starts - torch.tensor(evicted).repeat_interleave(self.heads)
        size, table = self._capacities[0], None
        if len(set(self._capacities)) > 1:
            size, counts = PAGE, capacities // PAGE
            nth = torch.arange(int(counts.max()))
            padding = nth >= counts[:, None]
            pages = (starts[:, None] // PAGE + nth).masked_fill(padding, 0)
            owners = torch.repeat_interleave(counts)
            runs = tuple((len(list(same)), slots) for slots, same in groupby(capacities.tolist()))
            table = PageTable(owners.to(device), pages.to(device), padding.to(device), runs)
        keys, values, positions = (part.unflatten(0, (-1, size)).detach() for part in self._pool)
        return Pages(keys, values, positions, offsets.to(device), table)
