"""Writes a prompt that keeps all its tokens straight into blocks, one forward pass at a time."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from kvsift.cache.block_pool import BLOCK_SIZE, BlockPool, Blocks, as_blocks, blocks_for
from kvsift.cache.dense import DenseKV
from kvsift.cache.manager import KVCacheManager, LayersByPool, StoredLayer, paged_kv
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints
from kvsift.cache.slots import KVSlots


class _LayerBlocks(NamedTuple):
    pool: BlockPool
    rows: Ints  # [heads, blocks]
    unused: int
    """The slots before the first token, since a prompt is aligned to the end of its last block."""


class BlockWriter(ABC):
    def append(self, layer: int, start: int, new: DenseKV) -> DenseKV:
        """Stores a layer's tokens from position `start` on. Returns a copy of all that it has."""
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
        stored: LayersByPool = {}
        for layer, (pool, rows, _) in self._layers.items():
            prompt, decode = np.hsplit(rows, [blocks_for(self._tokens)])
            kept = np.full(len(rows), self._tokens)
            stored.setdefault(pool, {})[layer] = StoredLayer(kept, prompt.ravel(), decode)
        return paged_kv(stored, self._tokens)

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
        """Shares the blocks of an uncut parent's first `shared` tokens, and leaves it as it is."""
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
