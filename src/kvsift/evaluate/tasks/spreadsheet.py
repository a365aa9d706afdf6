"""CSV as spreadsheets save it: any common separator, a title above the header, empty rows."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.io.rows import Rows
from kvsift.io.text_files import streamed_text

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 30
_LARGEST_CELL = 2**31 - 1


def in_spreadsheet(path: Path, is_header: Callable[[list[str]], bool], expected: str) -> Rows:
    with streamed_text(path) as file:
        lines = io.StringIO(file.read()).readlines()
    csv.field_size_limit(_LARGEST_CELL)
    headers = (
        (at, separator, cells)
        for at, line in enumerate(lines[:_MOST_TITLE_LINES])
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if is_header(cells)
    )
    at, separator, header = next(headers, (0, "", []))
    if not header:
        raise KvsiftError(f"{path}, line 1: no header names the columns {expected}.")
    names = [name.strip().lower() for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise KvsiftError(f"{path}, line {at + 1} has two columns called {twice!r}.")
    width = max(column for column, name in enumerate(names, start=1) if name)
    for where, cells in _records(path, lines, at + 1, separator):
        if any(cell.strip() for cell in cells[width:]):
            raise KvsiftError(
                f"{where} has {len(cells)} cells, and the header {width}. "
                f"A cell that holds {separator!r} needs quotes around it."
            )
        if any(cell.strip() for cell in cells) and not is_header(cells):
            yield where, dict(zip_longest(names[:width], cells[:width]))


def _records(
    path: Path, lines: list[str], first: int, separator: str
) -> Iterator[tuple[str, list[str]]]:
    """Each with the line that it starts on."""
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {first + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise KvsiftError(f"{where} has a quote that is stray or never closed.") from error
        if cells is None:
            return
        yield where, cells
