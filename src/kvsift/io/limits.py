"""How much of a file kvsift reads. Each is far above what a model's context can take."""

from kvsift.errors import KvsiftError
from kvsift.io.units import size

LARGEST_FILE = 2**28
"""Bytes, unpacked, of a file that is read whole."""
LONGEST_TEXT = 2**26
"""Characters of one document, cell or line."""


def require_size(name: str, count: int) -> None:
    if count > LARGEST_FILE:
        raise KvsiftError(f"{name} is over the {size(LARGEST_FILE)} that kvsift reads of a file.")


def require_length(name: str, text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise KvsiftError(f"{name} is over the {LONGEST_TEXT:,} characters that a text may have.")
    return text
