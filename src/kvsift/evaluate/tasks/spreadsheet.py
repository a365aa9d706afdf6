"""Tables as spreadsheets save them: any common separator, a title above the header, empty rows."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.io import office
from kvsift.io.rows import Rows, suffix_of
from kvsift.io.sizes import LARGEST_FILE
from kvsift.io.text_files import decoded_or_blank, read_bytes

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 30
_MOST_PADDED_COLUMNS = 256  # Past these, a short row does not list the cells that it lacks.

_Records = Iterable[tuple[str, list[str]]]
IsHeader = Callable[[list[str]], bool]


def in_spreadsheet(path: Path, is_header: IsHeader) -> Rows | None:
    """None if it has no header."""
    data = read_bytes(str(path), unzip=True)
    if suffix_of(path) in office.WORKBOOKS:
        return _in_workbook(path, office.sheets_of(str(path), data), is_header)
    lines = io.StringIO(decoded_or_blank(str(path), data)).readlines()
    csv.field_size_limit(LARGEST_FILE)
    for at, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for separator in _SEPARATORS:
            for cells in csv.reader([line], delimiter=separator, skipinitialspace=True):
                if is_header(cells):
                    records = _records(path, lines, at + 1, separator)
                    advice = f" A cell that holds {separator!r} needs quotes around it."
                    return _named(f"{path}, line {at + 1}", cells, records, is_header, advice)
    return None


def _in_workbook(path: Path, sheets: office.Sheets, is_header: IsHeader) -> Rows | None:
    """Of every sheet that has the header."""
    tables = []
    for title, rows in sheets.items():
        records = [(f"{path}, sheet {title}, row {n}", row) for n, row in rows.items()]
        for at, (where, cells) in enumerate(records[:_MOST_TITLE_LINES]):
            if is_header(cells):
                tables.append(_named(where, cells, records[at + 1 :], is_header))
                break
    return (row for table in tables for row in table) if tables else None


def _named(
    place: str, header: list[str], records: _Records, is_header: IsHeader, advice: str = ""
) -> Rows:
    names = [name.strip().lower() for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise KvsiftError(f"{place} has two columns called {twice[0]!r}.")
    width = max(column for column, name in enumerate(names, start=1) if name)
    for where, cells in records:
        if any(cell.strip() for cell in cells[width:]):
            raise KvsiftError(f"{where} has {len(cells)} cells, and the header {width}.{advice}")
        if any(cell.strip() for cell in cells) and not is_header(cells):
            listed = min(width, max(len(cells), _MOST_PADDED_COLUMNS))
            yield where, defaultdict(lambda: None, zip_longest(names[:listed], cells[:listed]))


def _records(
    path: Path, lines: list[str], first: int, separator: str
) -> Iterator[tuple[str, list[str]]]:
    """Each with the line that it starts on."""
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
