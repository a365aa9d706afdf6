"""Locates kvsift's folders, and writes files atomically and readable only by their owner."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from kvsift.errors import KvsiftError


def cache_folder() -> Path:
    """Returns the folder for files that can be rebuilt."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvsift"


def data_folder() -> Path:
    """Returns the folder for files that must last, such as trained gates."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "kvsift"


def require_folder(folder: Path) -> None:
    """Makes `folder` and checks that it is writable, so that long work does not fail at its end.

    Each folder that this makes is private. One that exists keeps its mode.
    """
    try:
        # With `parents=True`, mkdir would give the mode to the last folder alone.
        for parent in reversed(folder.parents):
            if not parent.exists():
                parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise KvsiftError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise KvsiftError(f"Cannot write in the folder {folder}: permission denied.")


def held(folder: Path, work: str) -> AbstractContextManager[object]:
    """Locks `folder` against other processes. The lock is released if this process dies."""
    lock = folder / "lock"
    if lock.exists() and lock.stat().st_size:  # filelock 3 empties the file that it locks.
        raise KvsiftError(f"{lock} is not kvsift's, and would be replaced. Choose another folder.")
    try:
        return filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise KvsiftError(f"Another {work} is at work in {folder}.") from None


def write_atomically(path: Path, data: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(data)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a file to fill, which then replaces `path` atomically.

    A new file is private, and one that exists keeps its mode. Each call has its own draft, so of
    several writers to one path the last wins, whole.
    """
    try:
        if path.exists() and not path.is_file():
            raise KvsiftError(f"Cannot write {path}: it is not a regular file.")
        with tempfile.TemporaryDirectory(".partial", ".kvsift-", path.parent) as folder:
            yield (draft := Path(folder) / "draft")
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.chmod(path.stat().st_mode if path.exists() else 0o600)
            os.replace(draft, path)
    except OSError as error:
        raise KvsiftError(f"Cannot write {path}: {error.strerror}.") from error
