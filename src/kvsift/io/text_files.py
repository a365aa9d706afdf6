"""Reads text files in any common encoding."""

import gzip
import io
import re
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from chardet import EncodingEra, detect

from kvsift.errors import KvsiftError
from kvsift.io.sizes import LARGEST_FILE, require_size

# These are refused by their first bytes, since chardet would take some of them for text.
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive",
    b"\x1f\x8b": "a gzip archive",
    b"{\\rtf": "RTF",
    b"\xd0\xcf\x11\xe0": "an old or encrypted Office file",
}
_SAMPLE_BYTES = 2**20
_SUPERSETS = {"ascii": "utf-8", "iso-8859-1": "windows-1252"}


def name_of(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_text(path: str) -> str:
    """Reads a file, or standard input for `-`. Line ends become "\\n"."""
    return decoded(name_of(path), read_bytes(path))


def read_bytes(path: str, unzip: bool = False) -> bytes:
    with _opened(path, unzip) as file:
        data = file.read(LARGEST_FILE + 1)
    require_size(name_of(path), len(data))
    return data


def decoded(name: str, data: bytes, is_a_page: bool = False) -> str:
    if not (text := decoded_or_blank(name, data, is_a_page)).strip():
        raise KvsiftError(f"{name} is empty.")
    return text


def decoded_or_blank(name: str, data: bytes, is_a_page: bool = False) -> str:
    return re.sub(r"\r\n?", "\n", data.decode(_encoding_of(name, data, is_a_page), "replace"))


@contextmanager
def streamed_text(path: Path) -> Iterator[TextIO]:
    """Opens a file of any size, gzipped or not. Check what it yields with `undecoded_byte`."""
    with _opened(str(path), unzip=True) as file:
        encoding = _encoding_of(str(path), file.read(_SAMPLE_BYTES))
        file.seek(0)
        yield io.TextIOWrapper(file, encoding, "surrogateescape")


def undecoded_byte(name: str, text: str, first_line: int = 1) -> str | None:
    """Describes the first byte that the `surrogateescape` handler left in a text, if any."""
    if not (match := re.search("[\udc80-\udcff]", text)):
        return None
    line = first_line + text.count("\n", 0, match.start())
    return f"{name}, line {line} has the byte 0x{ord(match[0]) & 0xFF:02X}"


@contextmanager
def _opened(path: str, unzip: bool) -> Iterator[io.BufferedReader]:
    opener = gzip.open if unzip and path.lower().endswith(".gz") else open
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else opener(path, "rb") as file:
            yield file  # type: ignore[misc]
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KvsiftError(f"Cannot read {name_of(path)}: {reason}.") from error


def _encoding_of(name: str, data: bytes, is_a_page: bool = False) -> str:
    for signature, kind in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise KvsiftError(f"{name} is {kind}, not text. Save it as plain text first.")
    # With more eras, chardet often mistakes Windows encodings. A web page can declare its encoding.
    era = EncodingEra.MODERN_WEB | (EncodingEra.LEGACY_ISO if is_a_page else EncodingEra(0))
    # chardet would count a terminal's colour codes as signs of a binary file.
    guess = detect(data.replace(b"\x1b[", b""), encoding_era=era, max_bytes=len(data) + 1)
    if guess["encoding"] is None:
        raise KvsiftError(f"{name} is binary, not text.")
    encoding = _SUPERSETS.get(guess["encoding"].lower(), guess["encoding"])
    is_unsure = guess["confidence"] < 0.95 and not encoding.lower().startswith("utf")
    if is_unsure and (byte := undecoded_byte(name, data.decode(errors="surrogateescape"))):
        warnings.warn(f"{byte}, which is not UTF-8, so it is read as {encoding}.", stacklevel=2)
    return encoding
