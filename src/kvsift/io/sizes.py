"""Formats sizes in bytes, and limits how much of a file kvsift reads."""

from kvsift.errors import KvsiftError


def size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 2**10:.1f} KiB"


LARGEST_FILE = 2**28
"""The most bytes, once unpacked, of a file that is read whole."""
LONGEST_TEXT = 2**26
"""The most characters of one document, cell or line."""


def require_size(name: str, count: int) -> None:
    if count > LARGEST_FILE:
        raise KvsiftError(f"{name} is over the {size(LARGEST_FILE)} that kvsift reads of a file.")


def require_length(name: str, text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise KvsiftError(f"{name} is over the {LONGEST_TEXT:,} characters that a text may have.")
    return text
