"""Lists a store's files, and decides how much of a disk a store may take. It imports no torch."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SUBFOLDER = "segments"
ENTRY, DRAFT = ".kv", ".draft"
_OUR_FILE = re.compile(rf"[0-9a-f]{{64}}(\{ENTRY}|\{DRAFT})")
_LARGEST_DEFAULT = 64 * 2**30
_SPARE_BYTES, _SPARE_SHARE = 2**30, 20


class StoredFile(NamedTuple):
    used_ns: int
    """When a prompt last used it."""
    size: int
    path: Path


def stored_files(folder: Path) -> list[StoredFile]:
    """Returns the entries and drafts in a store's folder, the least recently used first."""
    files = []
    with suppress(FileNotFoundError), os.scandir(folder / SUBFOLDER) as entries:
        for entry in entries:
            if _OUR_FILE.fullmatch(entry.name):
                with suppress(FileNotFoundError):  # Another process has just removed it.
                    status = entry.stat()
                    files.append(StoredFile(status.st_mtime_ns, status.st_size, Path(entry.path)))
    return sorted(files)


def allowed_bytes(folder: Path, used: int, limit: int | None) -> int:
    """Returns the most that a store may hold, given that it now holds `used` bytes.

    By default that is a quarter of the room that the disk would have without the store. No limit
    lets a store take the disk's last GiB, or the last twentieth of a small disk.
    """
    disk = shutil.disk_usage(folder)
    room = disk.free + used
    if limit is None:
        limit = min(_LARGEST_DEFAULT, room // 4)
    return max(0, min(limit, room - min(_SPARE_BYTES, disk.total // _SPARE_SHARE)))
