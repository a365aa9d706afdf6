"""Extracts the text of Word documents and Excel workbooks."""

import io
import re
import warnings
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from zipfile import ZipFile

from kvsift.errors import KvsiftError, first_line, installed, require_extra
from kvsift.io.sizes import LONGEST_TEXT, require_size

WORD, WORKBOOKS = (".docx",), (".xlsx", ".xlsm")
# Each value is (placeholder, Markdown). No text holds a placeholder, and anydoc leaves it alone.
_SCRIPTS = {"superscript": ("\ufdd0", "^"), "subscript": ("\ufdd1", "~")}
_STYLES = "word/styles.xml"
# Each entry is the parts of a file to search, the XML to look for, and the warning if it is there.
_UNREAD = (
    (r"word/(header|footer|comments).*", b"</w:t>", "Headers, footers and comments are left out"),
    (r"xl/(sharedStrings|worksheets).*", b"<vertAlign", "An exponent runs into the text before it"),
)

Sheets = dict[str, dict[int, list[str]]]


def word_text(name: str, data: bytes) -> str:
    """Returns the document as Markdown."""
    if not all(map(installed, ("anydoc", "mammoth", "turbohtml"))):
        packages = "firecrawl-anydoc mammoth turbohtml"  # PyPI's `anydoc` is another project.
        raise KvsiftError(f"{name} needs the 'documents' extra: pip install {packages}")
    import anydoc

    with _reading(name, data, "a Word file") as archive:
        with ZipFile(file := io.BytesIO(), "w") as copy:
            for part in dict.fromkeys(archive.namelist()):
                content = archive.read(part)
                is_text = part.endswith(".xml") and b"</w:t>" in content
                copy.writestr(part, _prepared(content, archive) if is_text else content)
        # With any other `ocr`, anydoc may send a file to its maker's service.
        text = anydoc.to_markdown_bytes(file.getvalue(), "docx", ocr="reject").strip()
    for placeholder, mark in _SCRIPTS.values():  # Two in a row mean one exponent was split.
        text = text.replace(2 * placeholder, "").replace(placeholder, mark)
    return text


def _prepared(content: bytes, archive: ZipFile) -> str:
    """Spells out the symbols and exponents that anydoc would lose, and drops links' addresses."""
    from mammoth.docx.dingbats import dingbats
    from turbohtml import Element, Html, Text, parse_xml

    styles = archive.read(_STYLES) if _STYLES in archive.namelist() else b"<none/>"
    xml = parse_xml(content.decode("utf-8-sig")).strip_tags(r"w\:hyperlink, w\:fldSimple")
    for symbol in xml.select(r"w\:sym, w\:noBreakHyphen"):
        key = symbol.attr("w:font"), int(symbol.attr("w:char") or "0", 16) & 0xFF
        shown = chr(dingbats.get(key, 0xFFFD)) if symbol.tag == "w:sym" else "-"
        symbol.replace_with(Element("w:t", {}, [Text(shown)]))
    for script, (placeholder, _) in _SCRIPTS.items():
        aligned = rf"w\:vertAlign[w\:val={script}]"
        matching = parse_xml(styles.decode("utf-8-sig")).select(rf"w\:style:has({aligned})")
        styled = (rf'w\:rStyle[w\:val="{style.attr("w:styleId")}"]' for style in matching)
        for run in xml.select(rf"w\:rPr:has({', '.join((aligned, *styled))}) ~ w\:t"):
            run.set_text(f"{placeholder}{run.text}{placeholder}")
    return xml.remove(r"w\:instrText").serialize(Html(xml=True))


def workbook_text(name: str, data: bytes) -> str:
    tables = []
    for title, rows in sheets_of(name, data).items():
        lines = (" ".join(" | ".join(row).split()) for row in rows.values())
        tables.append("\n".join((f"Sheet: {title}\n", *lines)))
    return "\n\n".join(tables)


def sheets_of(name: str, data: bytes) -> Sheets:
    """Returns each visible sheet's rows by their numbers, without empty rows or columns."""
    require_extra(f"{name} is a workbook, which", "documents", "openpyxl", "xlfmt")
    filled: dict[str, dict[int, dict[int, str]]] = {}
    with _reading(name, data, "a workbook"), warnings.catch_warnings(action="ignore"):
        blanks = set()
        for (title, row, column), cell in _cells(data, as_values=True):
            if text := _cell_text(cell):
                filled.setdefault(title, {}).setdefault(row, {})[column] = text
            elif cell.value is None and cell.data_type != "str":  # A saved "" has this type.
                blanks.add((title, row, column))
        formulas = _cells(data, as_values=False) if blanks else ()
        unsaved = [place for place, cell in formulas if cell.data_type == "f" and place in blanks]
    if unsaved:
        first = "sheet {}, row {}, column {}".format(*unsaved[0])
        message = f"{name}, {first} is a formula with no saved value ({len(unsaved)} in all)."
        warnings.warn(f"{message} Such cells are blank until Excel saves it.", stacklevel=2)
    return {title: _aligned(name, rows) for title, rows in filled.items()}


def _cells(data: bytes, as_values: bool) -> Iterator[tuple[tuple[str, int, int], Any]]:
    """Yields the sheet, row and column of each cell that the file stores, and the cell."""
    from openpyxl import load_workbook
    from openpyxl.cell.read_only import ReadOnlyCell

    for sheet in load_workbook(io.BytesIO(data), read_only=True, data_only=as_values).worksheets:
        sheet.reset_dimensions()  # Some programs state a wrong size.
        sheet._get_row = lambda stored, *_: stored  # openpyxl would pad rows, up to 16,384 cells.
        for stored in sheet.rows if sheet.sheet_state == "visible" else ():
            for cell in stored:
                yield (sheet.title, cell["row"], cell["column"]), ReadOnlyCell(sheet, **cell)


def _cell_text(cell: Any) -> str:
    """Formats a number as Excel does, but a date by ISO 8601, which no locale changes."""
    from xlfmt import format_value

    if cell.value is None:
        return ""
    if cell.data_type != "n":
        return str(cell.value).removesuffix(" 00:00:00") if cell.is_date else str(cell.value)
    if cell.number_format in ("General", "@") or abs(cell.value) >= 1e15:
        return f"{cell.value:.15g}"  # These are the digits that Excel keeps.
    return format_value(cell.value, cell.number_format).strip()


def _aligned(name: str, rows: dict[int, dict[int, str]]) -> dict[int, list[str]]:
    columns = sorted({column for row in rows.values() for column in row})
    if len(rows) * len(columns) > LONGEST_TEXT:
        raise KvsiftError(f"{name} has a sheet that spans over {LONGEST_TEXT:,} cells.")
    return {
        number: [row.get(column, "") for column in columns[: bisect(columns, max(row))]]
        for number, row in rows.items()
    }


@contextmanager
def _reading(name: str, data: bytes, kind: str) -> Iterator[ZipFile]:
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            require_size(f"Unpacked, {name}", sum(part.file_size for part in archive.infolist()))
            for parts, sign, loss in _UNREAD:
                searched = filter(re.compile(parts).fullmatch, archive.namelist())
                if any(sign in archive.read(part) for part in searched):
                    warnings.warn(f"{name} is not read quite as shown. {loss}.", stacklevel=2)
            yield archive
    except KvsiftError:
        raise
    except Exception as error:  # A damaged file can raise anything.
        raise KvsiftError(f"Cannot read {name} as {kind}: {first_line(error)}.") from error
