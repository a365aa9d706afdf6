"""Owns an engine's block pools, and writes prefilled sequences into them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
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

    allocation: Blocks  # It keeps the blocks alive until a table references them.
    kept: Ints  # [heads]
    prompt: Ints  # [blocks], head by head
    decode: Ints  # [heads, blocks]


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
        layers = []
        for _ in range(len(snapshots[0].layers)):
            sources = [snapshot.layers.pop(0) for snapshot in snapshots]
            pool = self.pool_for(sources[0].slots.format)
            layers.append(_store_layer(pool, sources, room_blocks))
        rows = zip(zip(*layers, strict=True), snapshots, strict=True)
        return [_paged_kv(stored, len(snapshot.ids)) for stored, snapshot in rows]


def _paged_kv(stored: Sequence[_StoredLayer], length: int) -> PagedKV:
    """Builds the cache of a sequence that has seen `length` tokens, with a table for each pool."""
    tables = []
    for pool in dict.fromkeys(layer.allocation.pool for layer in stored):
        layers = {i: layer for i, layer in enumerate(stored) if layer.allocation.pool is pool}
        bounds = accumulate((len(layer.kept) for layer in layers.values()), initial=0)
        heads = dict(zip(layers, starmap(slice, pairwise(bounds)), strict=True))
        _, *columns = zip(*layers.values(), strict=True)
        kept, prompt, decode = map(np.concatenate, columns)
        tables.append(BlockTable(heads, kept, Blocks(pool, prompt), Blocks(pool, decode), length))
    return PagedKV(tables, length)


def _store_layer(pool: BlockPool, sources: list[PackedKV], room: Ints) -> list[_StoredLayer]:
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
        return _StoredLayer(allocation, kept[row], prompt[bounds[row] : bounds[row + 1]], decode)

    return [stored(row) for row in range(len(sources))]


class BlockWriter:
    """Writes an uncut prompt straight into blocks, one forward pass at a time."""

    def __init__(self, manager: KVCacheManager, tokens: int, room: int) -> None:
        """Each head gets blocks for a prompt of `tokens`, and `room` free slots after them."""
        self._manager, self._tokens, self._room = manager, tokens, room
        self._fork: PagedKV | None = None
        self._stored: list[_StoredLayer] = []

    def continue_from(self, parent: PagedKV, shared: int) -> None:
        """Shares the blocks of an uncut parent's first `shared` tokens, and leaves it unchanged."""
        self._fork = parent.fork()
        self._fork.truncate(shared)
        self._fork.reserve(self._tokens - shared + self._room)

    def append(self, layer: int, start: int, new: DenseKV) -> DenseKV:
        """Stores a layer's tokens from position `start` on. Returns a copy of the whole layer."""
        pool, rows = self._blocks_of(layer, new)
        # A prompt is aligned to the end of its last block, so its first slots may be unused.
        unused = -(self._fork.prefilled if self._fork else self._tokens) % BLOCK_SIZE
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

    def finish(self) -> PagedKV:
        """Returns the sequence's cache, once every layer has the whole prompt."""
        kv = self._fork or _paged_kv(self._stored, self._tokens)
        kv.length = self._tokens
        return kv

    def _blocks_of(self, layer: int, like: DenseKV) -> tuple[BlockPool, Ints]:
        """Returns the layer's pool, and its [heads, blocks] ids."""
        heads = len(like.keys)
        if self._fork:
            table = self._fork.table_of(layer)
            return table.pool, table.blocks_of(layer).reshape(heads, -1)
        # Only a layer's first keys show the dtype that the model gives them.
        if layer == len(self._stored):
            pool, filled = self._manager.pool_for(KVSlots(*like).format), blocks_for(self._tokens)
            allocation = pool.allocate(heads * (filled + blocks_for(self._room)))
            prompt, decode = np.hsplit(allocation.ids.reshape(heads, -1), [filled])
            kept = np.full(heads, self._tokens)
            self._stored.append(_StoredLayer(allocation, kept, prompt.ravel(), decode))
        allocation = self._stored[layer].allocation
        return allocation.pool, allocation.ids.reshape(heads, -1)
