"""Keeps entries in one file with no name, which the system frees however the process ends."""

import mmap
import sys
import tempfile
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.ranges import FreeList
from kvsift.store.medium import Draft, Medium
from kvsift.store.space import allowed_bytes


@dataclass(eq=False)
class _Extent:
    """A part of the file. It is used again only once no entry has it and no tensor views it."""

    mapping: mmap.mmap
    start: int
    size: int

    def view(self) -> Tensor:
        array = np.frombuffer(self.mapping, np.uint8, self.size, self.start)
        weakref.finalize(array, self._unmap_pages)
        return torch.from_numpy(array)

    def _unmap_pages(self) -> None:
        # The pages stay in the system's cache, but no longer count as this process's memory.
        if hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.size)


class Scratch(Medium):
    def __init__(self, folder: Path, limit: int | None) -> None:
        """Prepares to make the file in `folder`, once there is something to write."""
        self._folder, self._limit, self._lock = folder, limit, threading.RLock()
        self._entries = OrderedDict[str, _Extent]()  # The least recently used comes first.
        self._file: IO[bytes] | None = None
        self._size = 0
        self._free = FreeList()
        self._free.add(np.array([0]), np.array([sys.maxsize]))
        # Garbage collection can release a part at any moment, so it waits here for the next draft.
        self._released = deque[tuple[int, int]]()

    def open(self, name: str) -> Tensor | None:
        return extent.view() if (extent := self._entries.get(name)) else None

    def touch(self, names: list[str]) -> None:
        with self._lock:
            for name in reversed(names):
                if name in self._entries:
                    self._entries.move_to_end(name)

    def drafts(self, size: int, count: int, keep: Collection[str]) -> list[Draft]:
        with self._lock:
            padded, capacity, drafts = size + -size % mmap.PAGESIZE, self.capacity(), list[Draft]()
            while len(drafts) < count and (start := self._take(padded, capacity, keep)) is not None:
                try:
                    self._grow(start + padded, capacity)
                except OSError:
                    self._released.append((start, start + padded))
                    raise
                extent = _Extent(self._map, start, size)
                weakref.finalize(extent, self._released.append, (start, start + padded))
                drafts.append(_Part(self, extent))
            return drafts

    def capacity(self) -> int:
        if self._limit == 0:
            return 0
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        return allowed_bytes(self._folder, self.used_bytes(), self._limit)

    def used_bytes(self) -> int:
        with self._lock:
            return sum(extent.size for extent in self._entries.values())

    def write(self, offset: int, content: memoryview) -> None:
        assert self._file is not None
        with self._lock:
            self._file.seek(offset)
            while content:
                content = content[self._file.write(content) :]

    def add(self, name: str, extent: _Extent) -> None:
        with self._lock:
            self._entries[name] = extent

    def _take(self, size: int, capacity: int, keep: Collection[str]) -> int | None:
        """Returns the start of a free part, after dropping old entries if that is needed."""
        while True:
            while self._released:
                self._free.add(*np.array(self._released.popleft())[:, None])
            start = self._free.take_run(size)
            assert start is not None
            if start + size <= capacity:
                return start
            self._released.append((start, start + size))
            if (oldest := next((name for name in self._entries if name not in keep), None)) is None:
                return None
            del self._entries[oldest]

    def _grow(self, size: int, capacity: int) -> None:
        """Makes the file, which is sparse, at least this long. Earlier mappings stay valid."""
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if size > self._size:
            size = max(size, min(2 * self._size, capacity))  # Each mapping takes a descriptor.
            self.write(size - 1, memoryview(b"\0"))
            self._map, self._size = mmap.mmap(self._file.fileno(), size), size


class _Part(Draft):
    def __init__(self, scratch: Scratch, extent: _Extent) -> None:
        self._scratch, self._extent, self.data = scratch, extent, extent.view()

    def write(self, offset: int, content: memoryview) -> None:
        self._scratch.write(self._extent.start + offset, content)

    def publish(self, name: str) -> None:
        self._scratch.add(name, self._extent)
