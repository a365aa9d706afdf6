"""Keeps entries as files in a folder, which lasts and which several processes can share.

No lock is needed. A file gets its name by a rename once it is whole, and is never changed, so a
process that has mapped it can go on reading after another has replaced or removed it.
"""

import errno
import os
import secrets
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from kvsift.errors import KvsiftError, first_line
from kvsift.io.disk import require_folder
from kvsift.store.medium import Draft, Medium
from kvsift.store.space import DRAFT, ENTRY, SUBFOLDER, allowed_bytes, stored_files

_ABANDONED_NS = 3600 * 10**9  # A draft that no one has written to for an hour has lost its writer.


class Folder(Medium):
    def __init__(self, path: Path, limit: int | None) -> None:
        self._path, self._limit, self._files = path, limit, path / SUBFOLDER
        try:
            require_folder(self._files)
        except KvsiftError as error:
            # A wrong path is the user's mistake. A full disk is not, and it may have room later.
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
        with suppress(OSError):
            self._make_room(0, ())  # The limit may be lower than an earlier process's.

    def open(self, name: str) -> Tensor | None:
        path = self._files / f"{name}{ENTRY}"
        try:
            status = path.stat()
        except FileNotFoundError:
            return None
        # Another user could write keys that change the answer, with a checksum to match.
        is_ours = not hasattr(os, "geteuid") or status.st_uid == os.geteuid()
        return _mapped(path, status.st_size, shows_writes=False) if is_ours else None

    def touch(self, names: list[str]) -> None:
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(FileNotFoundError):
                os.utime(self._files / f"{name}{ENTRY}", ns=(now, now - 1000 * index))

    def drafts(self, size: int, count: int, keep: Collection[str]) -> list[Draft]:
        count = min(count, self._make_room(size * count, keep) // size)
        return [_DraftFile(self._files, size) for _ in range(count)]

    def capacity(self) -> int:
        return allowed_bytes(self._path, self.used_bytes(), self._limit)

    def used_bytes(self) -> int:
        return sum(file.size for file in stored_files(self._path))

    def _make_room(self, wanted: int, keep: Collection[str]) -> int:
        """Removes the least recently used files until `wanted` bytes fit. Returns the room."""
        self._path.mkdir(0o700, parents=True, exist_ok=True)  # A user may have removed it.
        self._files.mkdir(0o700, exist_ok=True)
        files, abandoned = stored_files(self._path), time.time_ns() - _ABANDONED_NS
        used = sum(file.size for file in files)
        room = allowed_bytes(self._path, used, self._limit) - used
        for file in files:
            is_abandoned = file.path.suffix == DRAFT and file.used_ns < abandoned
            if is_abandoned or (room < wanted and file.path.stem not in keep):
                file.path.unlink(missing_ok=True)
                room += file.size
        return max(0, room)


class _DraftFile(Draft):
    """It holds no descriptor, since a long prompt has hundreds of drafts at once."""

    def __init__(self, folder: Path, size: int) -> None:
        self._path = folder / f"{secrets.token_hex(32)}{DRAFT}"
        weakref.finalize(self, _remove, self._path)
        self._path.touch(0o600, exist_ok=False)
        os.truncate(self._path, size)  # From now on, other processes count its whole size.
        self.data = _mapped(self._path, size, shows_writes=True)

    def write(self, offset: int, content: memoryview) -> None:
        # On a full disk, a write through the mapping would kill the process. This one raises.
        with self._path.open("r+b") as file:
            file.seek(offset)
            file.write(content)

    def publish(self, name: str) -> None:
        self._path.replace(self._path.with_name(f"{name}{ENTRY}"))


def _mapped(path: Path, size: int, shows_writes: bool) -> Tensor:
    """Maps a file. Unlike Python's `mmap`, torch keeps no descriptor open for it."""
    try:
        return torch.from_file(str(path), shows_writes, size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise OSError(errno.EIO, first_line(error)) from error


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
