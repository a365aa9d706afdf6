"""Writes CSV files in which a spreadsheet finds no formula to execute."""

import csv
import io
import re
from collections.abc import Iterable

# A spreadsheet that splits on anything but commas ignores our quotes, so a cell may begin after
# any separator or line break within a text. Spaces are too common to guard more than an "=".
_BEFORE_A_FORMULA = re.compile(
    r"""(?:\A|(?<=[;|\t\r\n]))(?=(?:[^\S\t\r\n]|")*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
    r"""|\A(?=[\t\r])|(?<=[ :])(?="*=[^\s=])"""
)


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 6)
    if not isinstance(value, str):
        return value
    return _BEFORE_A_FORMULA.sub("'", value).replace("\0", "\ufffd")


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in [header, *rows])
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the BOM to see UTF-8.
