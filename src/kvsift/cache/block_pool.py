"""A pool of reference-counted blocks. A block holds 16 tokens of one KV head, of any layer.

The pool is made of slabs, each one allocation. It grows by adding a slab and shrinks by dropping
an empty one, so a block never moves: kernels are given its address, and a CUDA graph stays valid.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.ranges import NO_INTS, FreeList, Ints
from kvsift.cache.slots import KVSlots, SlotFormat
from kvsift.cache.transfer import to_device
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size

BLOCK_SIZE = 16
ADDRESSES_PER_BLOCK = 4
"""A block has addresses for its keys, values, positions and scales (0 if it is unquantised)."""


class OutOfMemoryError(KvsiftError, torch.OutOfMemoryError):
    """A device or a pool is full. Handlers of either parent class catch it."""


class Slab(NamedTuple):
    first: int
    """The id of its first block."""
    size: int
    slots: KVSlots  # [size * BLOCK_SIZE, ...]
    blocks: KVSlots  # [size, BLOCK_SIZE, ...], a view of `slots`
    addresses: list[int]
    permanent: bool


class Placement(NamedTuple):
    """The part of a list of blocks that lies in one slab."""

    slab: Slab
    list_indices: Tensor | None
    """The blocks' indices in the list, or None if this slab holds the whole list."""
    blocks: Tensor
    """The blocks' indices in the slab."""


class Blocks:
    """Holds one reference to each block in `ids`, until this object is garbage collected."""

    ids = NO_INTS

    def __init__(self, pool: "BlockPool", ids: Ints) -> None:
        self.pool = pool
        pool.retain(ids)
        self.ids = ids

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.ids.size and not exiting():  # At exit, this module's globals may be gone.
            self.pool.release(self.ids)


class BlockPool:
    def __init__(self, format: SlotFormat) -> None:
        self.format = format
        self.block_bytes = BLOCK_SIZE * format.kv_bytes
        self.used = 0
        self.limit = sys.maxsize
        """The most blocks that may be in use at once."""
        self.reclaim: Callable[[], bool] = lambda: False
        """Called when the pool is full. It frees some blocks, or returns False."""
        self._slabs: list[Slab] = []  # Sorted by id. It is replaced, so readers need no lock.
        self._references = np.zeros(0, dtype=np.int32)
        self._free, self._spare_ids = FreeList(), FreeList()
        self._lock = threading.Lock()
        self._released: deque[Ints] = deque()

    @property
    def capacity(self) -> int:
        return sum(slab.size for slab in self._slabs)

    def preallocate(self, count: int) -> None:
        """Adds a slab that is kept even when it is empty."""
        with self._lock:
            first = self._add_slab(count, permanent=True)
            self._free.add(np.array([first]), np.array([first + count]))

    def allocate(self, count: int) -> Blocks:
        """Returns blocks that are consecutive if possible, since a CPU reads a run in one call."""
        self._collect()
        while self.used + count > self.limit:
            if not self.reclaim():
                raise OutOfMemoryError(
                    f"The KV cache is full: {size(count * self.block_bytes)} more does not fit "
                    f"beside the {size(self.used * self.block_bytes)} in use. "
                    "The other sequences are intact."
                )
        with self._lock:
            first = self._free.take_run(count)
            is_preallocated = any(slab.permanent for slab in self._slabs)
            if first is None and is_preallocated and len(self._free) >= count:
                ids = self._free.take_any(count)
            else:
                ids = np.arange(count) + (self._add_slab(count) if first is None else first)
            self.used += count
        return Blocks(self, ids)

    def retain(self, ids: Ints) -> None:
        with self._lock:
            self._references[ids] += 1

    def release(self, ids: Ints) -> None:
        self._released.append(ids)
        self._collect()

    def is_shared(self, block: int) -> bool:
        return bool(self._references[block] > 1)

    def addresses(self, ids: Ints) -> Ints:
        """Returns the blocks' addresses in device memory, as [blocks, ADDRESSES_PER_BLOCK]."""
        slabs, owners, within = self.find(ids)
        strides = [part[0].nbytes for part in slabs[0].blocks.tensors] + [0]
        bases = np.array([slab.addresses for slab in slabs], dtype=np.int64)
        return bases[owners] + within[:, None] * np.array(strides[:ADDRESSES_PER_BLOCK])

    def find(self, ids: Ints) -> tuple[list[Slab], Ints, Ints]:
        """Returns the slabs, the index of each block's slab, and its index within that slab."""
        slabs = self._slabs
        firsts = np.array([slab.first for slab in slabs])
        owners = np.searchsorted(firsts, ids, side="right") - 1
        return slabs, owners, ids - firsts[owners]

    def locate(self, ids: Ints) -> list[Placement]:
        (slabs, owners, within), device = self.find(ids), self.format.device
        if (owners == owners[0]).all():
            return [Placement(slabs[owners[0]], None, to_device(within, device))]
        parts = ((slabs[owner], np.flatnonzero(owners == owner)) for owner in np.unique(owners))
        return [
            Placement(slab, *to_device(np.stack([indices, within[indices]]), device))
            for slab, indices in parts
        ]

    def read(self, placements: list[Placement]) -> KVSlots:
        """Returns a copy of these blocks, as [blocks, BLOCK_SIZE, ...]."""
        if len(placements) == 1:
            return placements[0].slab.blocks.select(placements[0].blocks)
        count = sum(len(part.blocks) for part in placements)
        copy = as_blocks(self.format.empty(count * BLOCK_SIZE))
        for slab, list_indices, blocks in placements:
            assert list_indices is not None
            copy.write(list_indices, slab.blocks.select(blocks))
        return copy

    def write(self, ids: Ints, source: KVSlots) -> None:
        """Copies the [blocks, BLOCK_SIZE, ...] `source` into the blocks `ids`."""
        for slab, list_indices, blocks in self.locate(ids):
            part = source if list_indices is None else source.select(list_indices)
            slab.blocks.write(blocks, part)

    def _add_slab(self, count: int, permanent: bool = False) -> int:
        slots = self.format.empty(count * BLOCK_SIZE)
        # One id is left unused after each slab, so that a run of ids never spans two.
        first = self._spare_ids.take_run(count + 1)
        if first is None:
            first = len(self._references)
            self._references = np.pad(self._references, (0, count + 1))
        addresses = [0 if part is None else part.data_ptr() for part in slots]
        slab = Slab(first, count, slots, as_blocks(slots), addresses, permanent)
        self._slabs = sorted([*self._slabs, slab], key=lambda slab: slab.first)
        return first

    def _collect(self) -> None:
        # Garbage collection can release blocks in any thread, even one that holds the lock.
        # Such blocks wait in the queue for the next call.
        while self._released and not self._lock.locked():
            with self._lock:
                if self._released:
                    self._drop_references(self._released.popleft())

    def _drop_references(self, ids: Ints) -> None:
        self._references[ids] -= 1
        freed = ids[self._references[ids] == 0]
        if not freed.size:
            return
        self.used -= freed.size
        self._free.add(freed, freed + 1)
        slabs = [slab for slab in self._slabs if not slab.permanent]
        firsts = np.array([slab.first for slab in slabs], dtype=np.int64)
        stops = firsts + np.array([slab.size for slab in slabs], dtype=np.int64)
        if (empty := self._free.take_whole(firsts, stops)).any():
            dropped = set(firsts[empty].tolist())
            self._slabs = [slab for slab in self._slabs if slab.first not in dropped]
            self._spare_ids.add(firsts[empty], stops[empty] + 1)


def as_blocks(slots: KVSlots) -> KVSlots:
    return slots.map(lambda part: part.unflatten(0, (-1, BLOCK_SIZE)))


def blocks_for(slots: int) -> int:
    return -(-slots // BLOCK_SIZE)
