"""Word documents and Excel workbooks."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from typing import Any

from kvsift.errors import KvsiftError, first_line, require_extra
from kvsift.io.limits import require_size

WORD, WORKBOOKS = (".docx",), (".xlsx", ".xlsm")

Sheets = dict[str, list[list[str]]]


def word_as_html(name: str, data: bytes) -> str:
    require_extra(
        f"{name} is a Word file, which", "documents", "mammoth", "markdownify", "html5lib"
    )
    import mammoth

    with _reading(name, data, "a Word file") as file:
        no_images = mammoth.images.img_element(lambda _: {})
        return mammoth.convert_to_html(file, convert_image=no_images).value


def sheets_of(name: str, data: bytes) -> Sheets:
    """The rows of each visible sheet. A formula gives the value that was saved with it."""
    require_extra(f"{name} is a workbook, which", "documents", "openpyxl")
    import openpyxl

    with _reading(name, data, "a workbook") as file, warnings.catch_warnings(action="ignore"):
        sheets = {}
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # Some programs state a wrong size.
                sheets[sheet.title] = [list(map(_shown, row)) for row in sheet.values]
        return sheets


def _shown(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float):
        return f"{value:.15g}"  # The digits that Excel keeps.
    return "" if value is None else str(value)


@contextmanager
def _reading(name: str, data: bytes, kind: str) -> Iterator[io.BytesIO]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            require_size(f"Unpacked, {name}", sum(own.file_size for own in archive.infolist()))
        yield io.BytesIO(data)
    except KvsiftError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise KvsiftError(f"Cannot read {name} as {kind}: {first_line(error)}.") from error
