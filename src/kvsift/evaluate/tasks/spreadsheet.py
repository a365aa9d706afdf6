"""Reads CSV, TSV and workbook tables, allowing title lines above the header and empty rows."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import zip_longest
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.io import office
from kvsift.io.rows import Rows, suffix_of
from kvsift.io.sizes import LARGEST_FILE
from kvsift.io.text_files import decoded_or_blank, read_bytes

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 30
_MAX_PADDED_COLUMNS = 256  # A short row is padded with None up to this many columns.

_Records = Iterable[tuple[str, list[str]]]
IsHeader = Callable[[list[str]], bool]


def column_name(cell: object) -> str:
    return str(cell).strip().lower()


def in_spreadsheet(path: Path, is_header: IsHeader) -> Rows | None:
    """Returns the rows below the first line that `is_header` accepts, or None if there is none."""
    data = read_bytes(str(path), unzip=True)
    if suffix_of(path) in office.WORKBOOKS:
        return _in_workbook(path, office.sheets_of(str(path), data), is_header)
    lines = io.StringIO(decoded_or_blank(str(path), data)).readlines()
    csv.field_size_limit(LARGEST_FILE)
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for separator in _SEPARATORS:
            for cells in csv.reader([line], delimiter=separator, skipinitialspace=True):
                if is_header(cells):
                    records = _records(path, lines, index + 1, separator)
                    advice = f" A cell that holds {separator!r} needs quotes around it."
                    return _as_dicts(f"{path}, line {index + 1}", cells, records, is_header, advice)
    return None


def _in_workbook(path: Path, sheets: office.Sheets, is_header: IsHeader) -> Rows | None:
    """Returns the rows of every sheet that has the header."""
    tables = []
    for title, rows in sheets.items():
        records = [(f"{path}, sheet {title}, row {n}", row) for n, row in rows.items()]
        for index, (where, cells) in enumerate(records[:_MAX_TITLE_LINES]):
            if is_header(cells):
                tables.append(_as_dicts(where, cells, records[index + 1 :], is_header))
                break
    return (row for table in tables for row in table) if tables else None


def _as_dicts(
    place: str, header: list[str], records: _Records, is_header: IsHeader, advice: str = ""
) -> Rows:
    names = list(map(column_name, header))
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise KvsiftError(f"{place} has two columns called {duplicates[0]!r}.")
    width = max(column for column, name in enumerate(names, start=1) if name)
    for where, cells in records:
        if any(cell.strip() for cell in cells[width:]):
            raise KvsiftError(f"{where} has {len(cells)} cells, and the header {width}.{advice}")
        if any(cell.strip() for cell in cells) and not is_header(cells):
            listed = min(width, max(len(cells), _MAX_PADDED_COLUMNS))
            yield where, defaultdict(lambda: None, zip_longest(names[:listed], cells[:listed]))


def _records(path: Path, lines: list[str], first: int, separator: str) -> _Records:
    """Yields (location, cells) for each record, which may span several lines."""
    while first < len(lines):
        where, rest = f"{path}, line {first + 1}", map(lines.__getitem__, range(first, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells, taken = next(reader), reader.line_num
        except csv.Error as error:
            if separator != "\t":
                raise KvsiftError(f"{where} has a quote that is stray or never closed.") from error
            cells, taken = lines[first].rstrip("\n").split("\t"), 1  # Many TSV files quote nothing.
        yield where, cells
        first += taken
