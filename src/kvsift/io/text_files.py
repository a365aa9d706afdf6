"""Reading a text file however its editor saved it."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from kvsift.errors import KvsiftError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTAINERS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive, such as a Word file",
    b"\x1f\x8b": "a gzip archive",
}
# Text has tabs, line and page breaks, and in a terminal log bells, backspaces and escapes.
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_MOST_CONTROLS = 0.01
_SAMPLE_BYTES = 2**20


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str) -> str:
    """Read a file, or standard input for `-`. Line ends become "\\n"."""
    return decoded(name_of(path), read_bytes(path))


def read_bytes(path: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise KvsiftError(f"Cannot read {name_of(path)}: {error.strerror}.") from error


def decoded(name: str, data: bytes) -> str:
    text = data.decode(_checked_encoding(name, data, whole=True), errors="replace")
    if not text.strip():
        raise KvsiftError(f"{name} is empty.")
    return re.sub(r"\r\n?", "\n", text)


@contextmanager
def streamed_text(path: Path) -> Iterator[TextIO]:
    """Open a file of any size, gzipped or not. Its encoding is judged from its start."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            start = file.read(_SAMPLE_BYTES)
            encoding = _checked_encoding(str(path), start, whole=len(start) < _SAMPLE_BYTES)
            file.seek(0)
            yield io.TextIOWrapper(file, encoding, errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KvsiftError(f"Cannot read {path}: {reason}.") from error


def _checked_encoding(name: str, data: bytes, whole: bool) -> str:
    for signature, kind in _CONTAINERS.items():
        if data.startswith(signature):
            raise KvsiftError(f"{name} is {kind}, not text. Save it as plain text first.")
    try:
        encoding, text = _decode(data, whole)
    except UnicodeDecodeError:
        encoding, text = "", "\0"
    if "\0" in text or len(_CONTROLS.findall(text)) > _MOST_CONTROLS * len(text):
        raise KvsiftError(f"{name} is binary, or not text in UTF-8, UTF-16 or Windows-1252.")
    return encoding


def _decode(data: bytes, whole: bool) -> tuple[str, str]:
    def tried(encoding: str, errors: str = "strict") -> tuple[str, str]:
        return encoding, codecs.getincrementaldecoder(encoding)(errors).decode(data, whole)

    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return tried(encoding)
    # Unmarked UTF-16 shows itself by its spaces and Latin letters, whose high bytes are zero.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 1 + len(data) / 50:
        return tried("utf-16-le" if odd > even else "utf-16-be")
    try:
        return tried("utf-8")
    except UnicodeDecodeError:
        # UTF-8 that was cut short or has a stray byte would be garbled throughout as Windows-1252.
        _, repaired = tried("utf-8", "replace")
        if len(re.findall(r"[^\x00-\x7f]", repaired)) > 2 * repaired.count("\ufffd"):
            return "utf-8", repaired
        return tried("cp1252")
