"""One sequence's blocks in one pool: a row of the table for each KV head of each layer.

A head's row is its prompt blocks, then its decode blocks. The prompt's kept tokens are aligned to
the end of their last block, so every head starts a new block on the same decode step, and all have
as many decode blocks:

    head 0:  [...kkkkk][kkkkkkkk][kkkkkkkk] [dddddddd][dd......]
    head 1:                      [.....kkk] [dddddddd][dd......]
"""

from functools import cached_property

import numpy as np
from torch import Tensor

from kvsift.cache.block_pool import ADDRESSES_PER_BLOCK, BLOCK_SIZE, Blocks, blocks_for
from kvsift.cache.layer import PackedKV
from kvsift.cache.ranges import Ints, starts_of
from kvsift.cache.transfer import to_device

HEADER_SIZE = 4
"""On the device, each head has a header of int64s: the distance from it to the head's block
addresses; the head's first used slot; a decoded token's slot minus its position; and one unused."""


class BlockTable:
    """An immutable block table. A change makes a new one, which shares the blocks it keeps."""

    def __init__(
        self, layers: dict[int, slice], kept: Ints, prompt: Blocks, decode: Blocks, position: int
    ) -> None:
        """`layers` gives each layer's heads. `kept` counts each head's tokens in prompt blocks.

        `prompt` lists those blocks head by head, and `decode` is [heads, blocks]. The first
        decoded token is at `position`.
        """
        self.pool, self.layers, self.kept, self.position = prompt.pool, layers, kept, position
        self.prompt_slots: Ints = -(-kept // BLOCK_SIZE) * BLOCK_SIZE
        self.decode_slots: int = decode.ids.shape[1] * BLOCK_SIZE
        self.row_sizes: Ints = (self.prompt_slots + self.decode_slots) // BLOCK_SIZE
        self._prompt, self._decode, self._row_starts = prompt, decode, starts_of(self.row_sizes)

    @cached_property
    def blocks(self) -> Ints:
        """The block ids of every head's row, concatenated."""
        ends = np.repeat(np.cumsum(self.prompt_slots // BLOCK_SIZE), self._decode.ids.shape[1])
        return np.insert(self._prompt.ids, ends, self._decode.ids.ravel())

    def blocks_of(self, layer: int) -> Ints:
        heads = self.layers[layer]
        start = self._row_starts[heads.start]
        return self.blocks[start : start + self.row_sizes[heads].sum()]

    def trimmed(self, decoded: int) -> "BlockTable":
        """Returns a table without the decode blocks after the first `decoded` tokens."""
        return self._with_decode_blocks(self._decode.ids[:, : blocks_for(decoded)])

    def extended(self, slots: int) -> "BlockTable":
        new = self.pool.allocate(len(self.kept) * blocks_for(slots))
        columns = new.ids.reshape(len(self.kept), -1)
        return self._with_decode_blocks(np.hstack([self._decode.ids, columns]))

    def writable_at(self, decoded: int) -> "BlockTable":
        """Returns a table in which no fork shares the next token's block (copy-on-write)."""
        column = decoded // BLOCK_SIZE
        if decoded >= self.decode_slots or not self.pool.is_shared(self._decode.ids[0, column]):
            return self
        ids, copies = self._decode.ids.copy(), self.pool.allocate(len(self.kept))
        self.pool.write(copies.ids, self.pool.read(self.pool.locate(ids[:, column])))
        ids[:, column] = copies.ids
        return self._with_decode_blocks(ids)

    @cached_property
    def layer_addresses(self) -> Ints:
        """For each layer, the device address of its first head's header."""
        firsts = np.array([heads.start for heads in self.layers.values()])
        return self._on_device.data_ptr() + firsts * HEADER_SIZE * self._on_device.itemsize

    @cached_property
    def _on_device(self) -> Tensor:
        heads = len(self.kept)
        headers = np.zeros((heads, HEADER_SIZE), dtype=np.int64)
        to_addresses = (heads - np.arange(heads)) * HEADER_SIZE
        headers[:, 0] = to_addresses + self._row_starts * ADDRESSES_PER_BLOCK
        headers[:, 1] = self.prompt_slots - self.kept
        headers[:, 2] = self.prompt_slots - self.position
        table = np.concatenate([headers.ravel(), self.pool.addresses(self.blocks).ravel()])
        return to_device(table, self.pool.format.device)

    def _with_decode_blocks(self, decode: Ints) -> "BlockTable":
        prompt = Blocks(self.pool, self._prompt.ids)
        return BlockTable(self.layers, self.kept, prompt, Blocks(self.pool, decode), self.position)


def gather(tables: list[BlockTable], layer: int, decoded: list[int]) -> PackedKV:
    """Copies a layer of several sequences out of the pool they share, with their heads stacked.

    A sequence's copy has its prompt's tokens, and as many decoded ones as `decoded` says.
    """
    pool, ids = tables[0].pool, np.concatenate([table.blocks_of(layer) for table in tables])
    heads = tables[0].layers[layer]
    kept, prompt_slots, row_sizes = np.hstack(
        [(t.kept[heads], t.prompt_slots[heads], t.row_sizes[heads]) for t in tables]
    )
    starts = starts_of(row_sizes) * BLOCK_SIZE + prompt_slots - kept
    counts = kept + np.repeat(decoded, heads.stop - heads.start)
    slots = pool.read(pool.locate(ids)).map(lambda part: part.flatten(0, 1))
    return PackedKV(slots, tuple(starts.tolist()), tuple(counts.tolist()))
