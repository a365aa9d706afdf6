"""Streams training documents from text files, JSONL, Parquet or a Hub dataset."""

import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.io import rows
from kvsift.io.text_files import streamed_text, undecoded_byte

_READABLE = (*rows.JSON_LINES, ".parquet", ".txt", ".text", ".md", ".rst")
_UNSUPPORTED = (".json", ".csv", ".tsv")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_LONGEST_DOCUMENT = 2**22  # A text file with more characters is split into sections.
SECTION = 2**14
_OPEN_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Corpus:
    sources: Sequence[str]
    """Files, folders, or names of datasets on the Hub."""
    column: str = "text"
    subset: str | None = None
    split: str = "train"

    @property
    def names(self) -> list[str]:
        """The sources' names without their paths, since a gate's description may be shared."""
        return [Path(s).resolve().name if Path(s).exists() else s for s in self.sources]

    def documents(self) -> Iterator[str]:
        """Yields documents from the files in turn, so that a token limit reaches many files."""
        waiting = iter([reader for source in self.sources for reader in self._readers(source)])
        reading = deque(islice(waiting, _OPEN_AT_ONCE))
        while reading:
            text = next(reading[0], None)
            if text is None:
                reading.popleft()
                reading.extend(islice(waiting, 1))
                continue
            reading.rotate(-1)
            if text.strip():
                yield text.encode(errors="replace").decode()  # JSON can hold a lone surrogate.

    def require_text(self) -> None:
        if next(self.documents(), None) is None:
            raise KvsiftError(f"The corpus {', '.join(self.sources)} is empty.")

    def _readers(self, source: str) -> list[Iterator[str]]:
        path = Path(source)
        if path.is_dir():
            files = [
                file
                for file in sorted(path.rglob("*"))
                if rows.suffix_of(file) in _READABLE and file.is_file()
                if not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            if not files:
                raise KvsiftError(f"The folder {source} holds no {', '.join(_READABLE)} files.")
            return [self._read_file(file) for file in files]
        if path.exists():
            return [self._read_file(path)]
        if _HUB_NAME.fullmatch(source) and rows.suffix_of(path) not in _READABLE + _UNSUPPORTED:
            failure = f"{source} is not a file, and cannot be read from the Hub"
            return [self._texts(rows.on_hub(source, self.subset, self.split, failure))]
        raise KvsiftError(f"Cannot read {source}: there is no such file or folder.")

    def _read_file(self, path: Path) -> Iterator[str]:
        suffix = rows.suffix_of(path)
        if suffix in _UNSUPPORTED:
            raise KvsiftError(f"{path} is not text, JSONL or Parquet. Save it as one of those.")
        if suffix == ".parquet":
            return self._texts(rows.in_parquet(path, self.column))
        is_jsonl = suffix in rows.JSON_LINES
        return self._texts(rows.in_json_lines(path)) if is_jsonl else _read_text(path)

    def _texts(self, records: rows.Rows) -> Iterator[str]:
        for where, row in records:
            if isinstance(row, dict) and self.column not in row:
                raise KvsiftError(
                    f"{where} has no {self.column!r}. Name the text's column with --column, "
                    f"from: {', '.join(row) or '(it has none)'}."
                )
            text = row[self.column] if isinstance(row, dict) else row
            if not isinstance(text, str | None):
                raise KvsiftError(f"{where} holds {type(text).__name__} where text should be.")
            yield text or ""


def _read_text(path: Path) -> Iterator[str]:
    blocks = _blocks(path)
    if len(start := next(blocks, "")) < _LONGEST_DOCUMENT:
        yield start
        return
    for block in chain([start], blocks):
        yield from sections(block, SECTION)


def _blocks(path: Path) -> Iterator[str]:
    """Yields a file's text in blocks. Undecodable bytes cause one warning, and not an error."""
    line, bad_byte = 1, None
    with streamed_text(path) as file:
        while block := file.read(_LONGEST_DOCUMENT):
            if not bad_byte and (bad_byte := undecoded_byte(str(path), block, line)):
                warnings.warn(f"{bad_byte}. What cannot be decoded is read as '?'.", stacklevel=2)
            line += block.count("\n")
            yield block


def sections(text: str, size: int) -> Iterator[str]:
    """Splits `text` at newlines or spaces, into parts of at most `size` characters."""
    start = 0
    while len(text) - start > size:
        breaks = (text.rfind(gap, start + size // 2, start + size) for gap in "\n ")
        stop = next((index for index in breaks if index > start), start + size)
        yield text[start:stop]
        start = stop
    yield text[start:]
