"""Where kvsift keeps files, and writing them whole or not at all."""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import filelock

from kvsift.errors import KvsiftError


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvsift"


def data_folder() -> Path:
    """For what the user would miss."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share") / "kvsift"


def require_folder(folder: Path) -> None:
    """Make sure that files can be written there, before the work that they would hold."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise KvsiftError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    if not os.access(folder, os.W_OK):
        raise KvsiftError(f"Cannot write in the folder {folder}: permission denied.")


def held(folder: Path, work: str) -> AbstractContextManager[object]:
    """Keep other processes' work out of a folder. The lock goes when its process does."""
    try:
        return filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise KvsiftError(f"Another {work} is at work in {folder}.") from None


def write_whole(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.partial")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise KvsiftError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
