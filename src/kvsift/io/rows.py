"""Reads rows from JSONL, Parquet or a Hub dataset, each with its location for error messages."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, first_line, require_extra
from kvsift.io.sizes import LONGEST_TEXT, require_length
from kvsift.io.text_files import streamed_text, undecoded_byte

JSON_LINES = (".jsonl", ".ndjson")

Rows = Iterator[tuple[str, Any]]


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def in_json_lines(path: Path) -> Rows:
    with streamed_text(path) as lines:
        yield from parsed_lines(iter(lambda: lines.readline(LONGEST_TEXT + 1), ""), str(path))


def parsed_lines(lines: Iterable[str], name: str) -> Rows:
    for number, line in enumerate(lines, start=1):
        if byte := undecoded_byte(name, line, number):
            raise KvsiftError(f"{byte}, which cannot be decoded. Save the file as UTF-8.")
        if line.strip():
            where = f"{name}, line {number}"
            yield where, parsed_json(require_length(where, line).strip(), name, number)


def parsed_json(text: str, name: str, first_line_number: int = 1) -> Any:
    where = f"{name}, line {first_line_number}"
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise KvsiftError(f"{name}, line {line} is not JSON: {error.msg}.") from error
    except RecursionError:
        raise KvsiftError(f"{where} is nested too deep.") from None
    except ValueError:
        raise KvsiftError(f"{where} holds a number of thousands of digits.") from None


def in_parquet(path: Path, column: str | None = None) -> Rows:
    """Yields a Parquet file's rows. If it has `column`, no other column is read."""
    require_extra("Parquet", "data", "pyarrow")
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            columns = [column] if column in table.schema_arrow.names else None
            batches = table.iter_batches(batch_size=64, columns=columns)
            yield from _numbered(chain.from_iterable(b.to_pylist() for b in batches), str(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise KvsiftError(f"Cannot read {path}: {first_line(error)}") from error


def on_hub(name: str, subset: str | None, split: str, failure: str) -> Rows:
    """Streams a Hub dataset's rows. `failure` begins the message of any error."""
    require_extra(f"{failure}: that", "data", "datasets")
    import datasets

    from kvsift.io import hub

    with hub.failing_as(failure):
        yield from _numbered(datasets.load_dataset(name, subset, split=split, streaming=True), name)


def _numbered(rows: Iterable[Any], name: str) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, start=1))
