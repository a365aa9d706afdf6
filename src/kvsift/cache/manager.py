"""Owns an engine's block pools, and writes prefilled sequences into them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from kvsift.cache.block_pool import BLOCK_SIZE, BlockPool, Blocks, as_blocks, blocks_for
from kvsift.cache.block_table import BlockTable
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints, ranges, starts_of
from kvsift.cache.slots import KVSlots, SlotFormat
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device


class _StoredLayer(NamedTuple):
    """One layer of one sequence, once it is in blocks."""

    kept: Ints  # [heads]
    prompt: Ints  # [blocks], head by head
    decode: Ints  # [heads, blocks]


_LayersByPool = dict[BlockPool, dict[int, _StoredLayer]]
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
        """Copies the snapshots into blocks, each with `room` free slots in every head.

        The snapshots are emptied layer by layer, which keeps the peak low.
        """
        room_blocks = np.array([blocks_for(slots) for slots in room])
        allocations = []  # They hold the blocks until the tables do.
        stored: list[_LayersByPool] = [{} for _ in snapshots]
        for layer in range(len(snapshots[0].layers)):
            sources = [snapshot.layers.pop(0) for snapshot in snapshots]
            pool = self.pool_for(sources[0].slots.format)
            allocation, rows = _store_layer(pool, sources, room_blocks)
            allocations.append(allocation)
            for layers, row in zip(stored, rows, strict=True):
                layers.setdefault(pool, {})[layer] = row
        pairs = zip(stored, snapshots, strict=True)
        return [_paged_kv(layers, len(snapshot.ids)) for layers, snapshot in pairs]


def _paged_kv(stored: _LayersByPool, length: int) -> PagedKV:
    """Builds the cache of a sequence that has seen `length` tokens from its stored layers."""
    return PagedKV((_table(pool, layers, length) for pool, layers in stored.items()), length)


def _store_layer(
    pool: BlockPool, sources: list[PackedKV], room: Ints
) -> tuple[Blocks, list[_StoredLayer]]:
    """Stores all rows in one allocation, in which each head's free blocks follow its tokens."""
    kept = np.array([source.counts for source in sources])  # [rows, heads]
    filled = -(-kept // BLOCK_SIZE)
    sizes = filled + room[:, None]
    allocation = pool.allocate(int(sizes.sum()))
    firsts = starts_of(sizes.ravel()).reshape(sizes.shape)
    prompt = allocation.ids[ranges(firsts.ravel(), filled.ravel())]
    # `origins` says where each block begins in its source. A head's first block may begin before
    # the head's first token, and the table marks those slots as unused.
    ends = np.array([source.starts for source in sources]) + kept
    origins = ranges(-filled.ravel(), filled.ravel()) * BLOCK_SIZE
    origins += np.repeat(ends.ravel(), filled.ravel())
    bounds = np.r_[0, np.cumsum(filled.sum(axis=1))].tolist()

    device, start = pool.format.device, 0
    within = torch.arange(BLOCK_SIZE, device=device)
    for row, source in enumerate(sources, start=1):
        if row < len(sources) and sources[row].slots is source.slots:
            continue  # The rows of a packed prefill share a source, so they are copied at once.
        blocks, start = slice(start, bounds[row]), bounds[row]
        slots = (to_device(origins[blocks], device)[:, None] + within).flatten().clamp(min=0)
        pool.write(prompt[blocks], as_blocks(source.slots.select(slots)))

    def stored(row: int) -> _StoredLayer:
        decode = allocation.ids[(firsts[row] + filled[row])[:, None] + np.arange(room[row])]
        return _StoredLayer(kept[row], prompt[bounds[row] : bounds[row + 1]], decode)

    return allocation, [stored(row) for row in range(len(sources))]


def _table(pool: BlockPool, layers: dict[int, _StoredLayer], position: int) -> BlockTable:
    heads, start = {}, 0
    for layer, stored in layers.items():
        heads[layer], start = slice(start, start + len(stored.kept)), start + len(stored.kept)
    kept, prompt, decode = map(np.concatenate, zip(*layers.values(), strict=True))
    return BlockTable(heads, kept, Blocks(pool, prompt), Blocks(pool, decode), position)


class _LayerBlocks(NamedTuple):
    pool: BlockPool
    rows: Ints  # [heads, blocks]
    unused: int
    """The slots before the first token, since a prompt is aligned to the end of its last block."""


class BlockWriter(ABC):
    """Writes an uncut prompt straight into blocks, one forward pass at a time."""

    def append(self, layer: int, start: int, new: DenseKV) -> DenseKV:
        """Stores a layer's tokens from position `start` on. Returns a copy of the whole layer."""
        pool, rows, unused = self._blocks_of(layer, new)
        first, stop = unused + start, unused + start + new.tokens
        filled = rows[:, : blocks_for(stop)]
        copy = pool.read(pool.locate(filled.ravel()))
        held = DenseKV(*(part.flatten(0, 1).unflatten(0, (len(rows), -1)) for part in copy.tensors))
        for target, source in zip(held, new, strict=True):
            target[:, :unused] = 0  # A kernel may load these slots before it masks them.
            target[:, first:stop] = source
        changed = first // BLOCK_SIZE
        slots = KVSlots(*(part.flatten(0, 1) for part in held.span(changed * BLOCK_SIZE)))
        pool.write(filled[:, changed:].ravel(), as_blocks(slots))
        return held.span(unused, stop)

    @abstractmethod
    def finish(self) -> PagedKV:
        """Returns the sequence's cache, once every layer has the whole prompt."""

    @abstractmethod
    def _blocks_of(self, layer: int, like: DenseKV) -> _LayerBlocks: ...


class NewSequenceWriter(BlockWriter):
    def __init__(self, manager: KVCacheManager, tokens: int, room: int) -> None:
        """Each head gets blocks for a prompt of `tokens`, and `room` free slots after them."""
        self._manager, self._tokens, self._room = manager, tokens, room
        self._allocations: dict[int, Blocks] = {}
        self._layers: dict[int, _LayerBlocks] = {}

    def finish(self) -> PagedKV:
        stored: _LayersByPool = {}
        for layer, (pool, rows, _) in self._layers.items():
            prompt, decode = np.hsplit(rows, [blocks_for(self._tokens)])
            kept = np.full(len(rows), self._tokens)
            stored.setdefault(pool, {})[layer] = _StoredLayer(kept, prompt.ravel(), decode)
        return _paged_kv(stored, self._tokens)

    def _blocks_of(self, layer: int, like: DenseKV) -> _LayerBlocks:
        # Only a layer's first keys show the dtype that the model gives them.
        if layer not in self._layers:
            pool, heads = self._manager.pool_for(KVSlots(*like).format), len(like.keys)
            per_head = blocks_for(self._tokens) + blocks_for(self._room)
            self._allocations[layer] = pool.allocate(heads * per_head)
            rows = self._allocations[layer].ids.reshape(heads, per_head)
            self._layers[layer] = _LayerBlocks(pool, rows, -self._tokens % BLOCK_SIZE)
        return self._layers[layer]


class ContinuationWriter(BlockWriter):
    def __init__(self, parent: PagedKV, shared: int, tokens: int, room: int) -> None:
        """Shares the blocks of an uncut parent's first `shared` tokens, and leaves it unchanged."""
        self._tokens, self._kv = tokens, parent.fork()
        self._kv.truncate(shared)
        self._kv.reserve(tokens - shared + room)

    def finish(self) -> PagedKV:
        self._kv.length = self._tokens
        return self._kv

    def _blocks_of(self, layer: int, like: DenseKV) -> _LayerBlocks:
        table = self._kv.table_of(layer)
        rows = table.blocks_of(layer).reshape(len(like.keys), -1)
        return _LayerBlocks(table.pool, rows, -self._kv.prefilled % BLOCK_SIZE)
