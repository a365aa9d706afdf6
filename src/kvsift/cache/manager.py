"""The block pools of one engine, and writing prefilled sequences into them."""

from typing import NamedTuple

import numpy as np
import torch

from kvsift.cache.block_pool import BLOCK_SIZE, BlockPool, Blocks, as_blocks, blocks_for
from kvsift.cache.block_table import BlockTable
from kvsift.cache.packed import PackedKV
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints, ranges, starts_of
from kvsift.cache.slots import SlotFormat
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device


class StoredLayer(NamedTuple):
    """One layer of one sequence, once it is in blocks."""

    kept: Ints  # [heads]
    prompt: Ints  # [blocks], head by head
    decode: Ints  # [heads, blocks]


LayersByPool = dict[BlockPool, dict[int, StoredLayer]]
"""One sequence's layers, by their pool and their index."""


class KVCacheManager:
    def __init__(self) -> None:
        self.pools: dict[SlotFormat, BlockPool] = {}

    @property
    def used_bytes(self) -> int:
        return sum(pool.used * pool.block_bytes for pool in list(self.pools.values()))

    def pool_for(self, format: SlotFormat) -> BlockPool:
        return self.pools.get(format) or self.pools.setdefault(format, BlockPool(format))

    def store(self, snapshots: list[Snapshot], room: list[int]) -> list[PagedKV]:
        """Copy these into blocks, each with `room` free slots in every head.

        The snapshots are emptied layer by layer, which keeps the peak low.
        """
        room_blocks = np.array([blocks_for(slots) for slots in room])
        allocations = []  # They hold the blocks until the tables do.
        stored: list[LayersByPool] = [{} for _ in snapshots]
        for layer in range(len(snapshots[0].layers)):
            sources = [snapshot.layers.pop(0) for snapshot in snapshots]
            pool = self.pool_for(sources[0].slots.format)
            allocation, rows = _store_layer(pool, sources, room_blocks)
            allocations.append(allocation)
            for layers, row in zip(stored, rows, strict=True):
                layers.setdefault(pool, {})[layer] = row
        pairs = zip(stored, snapshots, strict=True)
        return [paged_kv(layers, len(snapshot.ids)) for layers, snapshot in pairs]


def paged_kv(stored: LayersByPool, length: int) -> PagedKV:
    """Builds the cache of a sequence that has seen `length` tokens from its stored layers."""
    return PagedKV((_table(pool, layers, length) for pool, layers in stored.items()), length)


def _store_layer(
    pool: BlockPool, sources: list[PackedKV], room: Ints
) -> tuple[Blocks, list[StoredLayer]]:
    """All rows in one allocation, in which each head's room follows its tokens."""
    kept = np.array([source.counts for source in sources])  # [rows, heads]
    filled = -(-kept // BLOCK_SIZE)
    sizes = filled + room[:, None]
    allocation = pool.allocate(int(sizes.sum()))
    firsts = starts_of(sizes.ravel()).reshape(sizes.shape)
    prompt = allocation.ids[ranges(firsts.ravel(), filled.ravel())]
    # Where each block's 16 slots begin in its source. A head's first block reaches back past the
    # head's own tokens; the table marks those slots as unused.
    ends = np.array([source.starts for source in sources]) + kept
    origins = ranges(-filled.ravel(), filled.ravel()) * BLOCK_SIZE
    origins += np.repeat(ends.ravel(), filled.ravel())
    bounds = np.r_[0, np.cumsum(filled.sum(axis=1))].tolist()

    device, start = pool.format.device, 0
    within = torch.arange(BLOCK_SIZE, device=device)
    for row, source in enumerate(sources, start=1):
        if row < len(sources) and sources[row].slots is source.slots:
            continue  # The rows of a packed prefill share their source, and one copy.
        own, start = slice(start, bounds[row]), bounds[row]
        slots = (to_device(origins[own], device)[:, None] + within).flatten().clamp(min=0)
        pool.write(prompt[own], as_blocks(source.slots.select(slots)))

    def stored(row: int) -> StoredLayer:
        decode = allocation.ids[(firsts[row] + filled[row])[:, None] + np.arange(room[row])]
        return StoredLayer(kept[row], prompt[bounds[row] : bounds[row + 1]], decode)

    return allocation, [stored(row) for row in range(len(sources))]


def _table(pool: BlockPool, layers: dict[int, StoredLayer], position: int) -> BlockTable:
    heads, start = {}, 0
    for layer, stored in layers.items():
        heads[layer], start = slice(start, start + len(stored.kept)), start + len(stored.kept)
    kept, prompt, decode = map(np.concatenate, zip(*layers.values(), strict=True))
    return BlockTable(heads, kept, Blocks(pool, prompt), Blocks(pool, decode), position)
