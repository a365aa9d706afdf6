"""Reads and writes a store's entries, each with a checksum. No failure of the disk gets past it.

An entry is a header of 64 bytes and then its payload. The header holds, in little-endian order,
`kvsiftkv`, the format, the payload's CRC-32 and size, the entry's name, and eight zeros.
"""

import logging
import os
import struct
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.io.disk import cache_folder
from kvsift.store.folder import Folder
from kvsift.store.medium import Draft, Medium, MemoryDraft
from kvsift.store.scratch import Scratch

FORMAT = 1
_HEADER = struct.Struct("<8sIIQ32s8x")
_log = logging.getLogger("kvsift")


class Store:
    def __init__(self, folder: str | os.PathLike[str] | None = None, limit: int | None = None):
        """Opens the store in `folder`. With None it is private, and ends with this object."""
        if folder == "":
            raise KvsiftError("The store's folder has no name. For this folder, give a dot.")
        self.is_lasting = folder is not None
        self._medium: Medium = Scratch(cache_folder(), limit)
        if folder is not None:
            self._medium = Folder(Path(folder).expanduser().absolute(), limit)
        self.writer = ThreadPoolExecutor(1, "kvsift store")
        """The thread that writes, so that a prefill need not wait for the disk."""
        self._has_warned = False

    def read(self, name: str) -> Tensor | None:
        """Returns an entry's mapped payload as uint8, or None if it is missing or damaged."""
        with suppress(OSError):
            if (data := self._medium.open(name)) is not None and len(data) > _HEADER.size:
                header, payload = data[: _HEADER.size], data[_HEADER.size :]
                checksum = zlib.crc32(payload.numpy().data)
                if header.numpy().tobytes() == _header(name, checksum, len(payload)):
                    return payload
        return None

    def touch(self, names: list[str]) -> None:
        """Marks these entries as used. Of these, the last will be dropped first."""
        with suppress(OSError):
            self._medium.touch(names)

    def begin(self, size: int, count: int, keep: Collection[str], holds: bool) -> "list[Writing]":
        """Starts up to `count` entries with payloads of `size`, dropping none in `keep` for them.

        If it `holds`, all are started, and any that the disk does not take stay in memory.
        """
        drafts, size = list[Draft](), _HEADER.size + size
        with self.writing():
            drafts = self._medium.drafts(size, count, keep)
        if holds:
            drafts += (MemoryDraft(size) for _ in range(count - len(drafts)))
        return [Writing(self, draft, holds) for draft in drafts]

    def can_hold(self, size: int) -> bool:
        """Returns whether this many bytes would fit, once older entries had made way."""
        with self.writing():
            return size <= self._medium.capacity()
        return False

    @property
    def used_bytes(self) -> int:
        with suppress(OSError):
            return self._medium.used_bytes()
        return 0

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Ends the block at a failure of the disk, and reports only the first such failure."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned, cause = True, error.strerror or error
                _log.warning(f"Cannot write to the store: {cause}. Prompts will be read again.")


class Writing:
    """One entry, whose payload is written from start to end."""

    def __init__(self, store: Store, draft: Draft, holds: bool) -> None:
        self._store, self._holds, self._written, self._checksum = store, holds, _HEADER.size, 0
        self._draft: Draft | None = draft

    def append(self, content: memoryview) -> None:
        start, draft = self._written, self._draft
        self._written, self._checksum = start + len(content), zlib.crc32(content, self._checksum)
        if draft is None:
            return
        with self._store.writing():
            return draft.write(start, content)
        self._draft = None
        if self._holds:
            self._draft = MemoryDraft(len(draft.data))
            self._draft.write(_HEADER.size, draft.data.numpy().data[_HEADER.size : start])
            self._draft.write(start, content)

    def finish(self, name: str | None) -> Tensor | None:
        """Returns the payload, or None if it was lost. With no name, no look-up will find it."""
        if (draft := self._draft) is None:
            return None
        assert self._written == len(draft.data)
        payload = draft.data[_HEADER.size :]
        if name is not None:
            with self._store.writing():
                draft.write(0, memoryview(_header(name, self._checksum, len(payload))))
                draft.publish(name)
        return payload


def _header(name: str, checksum: int, size: int) -> bytes:
    return _HEADER.pack(b"kvsiftkv", FORMAT, checksum, size, bytes.fromhex(name))
