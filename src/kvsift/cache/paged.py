"""One sequence's keys and values, in blocks."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import count
from statistics import mean
from typing import Any

import numpy as np

from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.cache.block_table import BlockTable, gather
from kvsift.cache.layer import PackedKV

POSITION_BYTES = 4

_versions = count()


class PagedKV:
    def __init__(self, tables: Iterable[BlockTable], length: int) -> None:
        self.tables = tuple(tables)
        """There is a table for each pool, and most models use one pool."""
        self.length = length
        """The tokens seen, evicted ones included."""
        self.prefilled = self.tables[0].position
        """The length when its prompt blocks were written. Every head holds all later tokens."""
        self.layer_count = sum(len(table.layers) for table in self.tables)
        self.version = next(_versions)
        """Identifies the current tables, among those of all sequences."""
        self.plans: dict[object, Any] = {}
        """An attention backend's cached results. They are dropped when the tables change."""
        self.writable_until = 0
        """Tokens before this position can be written without a call to `reserve`."""

    @property
    def decoded(self) -> int:
        return self.length - self.prefilled

    @property
    def kept_tokens(self) -> float:
        """The tokens held per head, averaged over the layers."""
        layers = (table.kept[heads] for table in self.tables for heads in table.layers.values())
        return float(mean(Fraction(int(kept.sum()), len(kept)) for kept in layers) + self.decoded)

    @property
    def longest_head(self) -> int:
        return max(int(table.kept.max()) for table in self.tables) + self.decoded

    @property
    def token_bytes(self) -> int:
        """The bytes of the keys and values held, without the free slots of their blocks."""
        return sum(
            int((table.kept + self.decoded).sum()) * table.pool.format.kv_bytes
            for table in self.tables
        )

    @property
    def block_bytes(self) -> int:
        return sum(int(table.row_sizes.sum()) * table.pool.block_bytes for table in self.tables)

    def table_of(self, layer: int) -> BlockTable:
        return next(table for table in self.tables if layer in table.layers)

    def gather(self, layer: int, length: int | None = None) -> PackedKV:
        """Returns a copy of a layer as it was at `length`, which must be at least `prefilled`."""
        decoded = self.decoded if length is None else length - self.prefilled
        return gather([self.table_of(layer)], layer, [decoded])

    def fork(self) -> "PagedKV":
        """Returns a cache that shares these blocks. A shared block is copied when it is written."""
        self.writable_until = 0
        return PagedKV((table.trimmed(self.decoded) for table in self.tables), self.length)

    def reserve(self, slots: int, growth: int = 0) -> None:
        """Gives each head `slots` free, unshared slots. If it must grow, adds `growth` or more."""
        tables = [table.writable_at(self.decoded) for table in self.tables]
        if (missing := self.decoded + slots - tables[0].decode_slots) > 0:
            tables = [table.extended(max(missing, growth)) for table in tables]
        self._replace(tables)
        self.writable_until = self.prefilled + tables[0].decode_slots

    def truncate(self, length: int) -> None:
        """Drops the tokens from `length` on, and releases the blocks that are left empty."""
        self.writable_until, self.length = 0, length
        self._replace([table.trimmed(self.decoded) for table in self.tables])

    def free(self) -> None:
        """Releases every block. The cache cannot be used afterwards."""
        self._replace([])

    def _replace(self, tables: list[BlockTable]) -> None:
        self.plans, self.version = {}, next(_versions)
        self.tables = tuple(tables)


def allocated_bytes(caches: list[PagedKV]) -> tuple[int, int]:
    """Returns the bytes of keys and values, and of positions. A shared block counts once."""
    kv_bytes = blocks = 0
    for tables in zip(*(cache.tables for cache in caches), strict=True):
        distinct = len(np.unique(np.concatenate([table.blocks for table in tables])))
        kv_bytes, blocks = kv_bytes + distinct * tables[0].pool.block_bytes, blocks + distinct
    return kv_bytes, blocks * BLOCK_SIZE * POSITION_BYTES
