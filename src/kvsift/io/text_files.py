"""Reading a text file however its editor saved it."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

import chardet

from kvsift.errors import KvsiftError
from kvsift.io.limits import LARGEST_FILE, require_size

# Some of these are text by their encoding.
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"{\\rtf": "RTF",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file",
}
_SAMPLE_BYTES = 2**20


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str) -> str:
    """Read a file, or standard input for `-`. Line ends become "\\n"."""
    return decoded(name_of(path), read_bytes(path))


def read_bytes(path: str, unzip: bool = False) -> bytes:
    with _opened(path, unzip) as file:
        data = file.read(LARGEST_FILE + 1)
    require_size(name_of(path), len(data))
    return data


def decoded(name: str, data: bytes) -> str:
    if not (text := decoded_or_blank(name, data)).strip():
        raise KvsiftError(f"{name} is empty.")
    return text


def decoded_or_blank(name: str, data: bytes) -> str:
    return re.sub(r"\r\n?", "\n", data.decode(_encoding_of(name, data), errors="replace"))


@contextmanager
def streamed_text(path: Path) -> Iterator[TextIO]:
    """Open a file of any size, gzipped or not. Its encoding is judged from its start."""
    with _opened(str(path), unzip=True) as file:
        encoding = _encoding_of(str(path), file.read(_SAMPLE_BYTES))
        file.seek(0)
        # What follows a start in ASCII is most likely UTF-8.
        yield io.TextIOWrapper(file, "utf-8" if encoding == "ascii" else encoding, "replace")


@contextmanager
def _opened(path: str, unzip: bool) -> Iterator[io.BufferedReader]:
    opener = gzip.open if unzip and path.lower().endswith(".gz") else open
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else opener(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KvsiftError(f"Cannot read {name_of(path)}: {reason}.") from error


def _encoding_of(name: str, data: bytes) -> str:
    for signature, kind in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise KvsiftError(f"{name} is {kind}, not text. Save it as plain text first.")
    # With every era's code pages, a short Windows text is often taken for a rarer one.
    era, most = chardet.EncodingEra.MODERN_WEB, len(data) + 1
    if (encoding := chardet.detect(data, encoding_era=era, max_bytes=most)["encoding"]) is None:
        raise KvsiftError(f"{name} is binary, not text.")
    return encoding
