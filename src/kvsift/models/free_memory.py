"""Measures a device's free memory."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int | None:
    """Returns the device's free bytes, or None if the system does not say."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    kibibytes = _number_in(_MEMINFO, r"MemAvailable:\s*(\d+)") if device.type == "cpu" else None
    if kibibytes is None:
        return None
    # A container's limit does not show in the machine's figure.
    limit = _number_in(_CGROUP / "memory.max", r"(\d+)")
    used = _number_in(_CGROUP / "memory.stat", r"anon (\d+)")
    return kibibytes * 1024 if limit is None else min(kibibytes * 1024, limit - (used or 0))


def release_unused_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Hands freed memory back to the system, since glibc would otherwise keep it."""
    if _MEMINFO.exists() and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _number_in(path: Path, pattern: str) -> int | None:
    try:
        match = re.search(f"(?m)^{pattern}", path.read_text())
    except OSError:
        return None
    return int(match[1]) if match else None
