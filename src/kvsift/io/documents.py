"""The text of the files that a question is about: text, PDF, HTML, Word or Excel."""

import io
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, first_line, installed, require_extra
from kvsift.io import office
from kvsift.io.limits import DEEPEST_NESTING, LONGEST_TEXT, require_length, too_deep
from kvsift.io.text_files import decoded, name_of, read_bytes

SAVED_SUFFIX = ".kvsift"

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)\b", re.IGNORECASE)
_IN_FOLDERS: tuple[str, ...] = (".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".pdf")
_IN_FOLDERS += (*_HTML_SUFFIXES, *office.WORD, *office.WORKBOOKS)
_LONGEST_NAME, _MOST_SPACES = 256, 8
_UNSEEN = "script, style, noscript, template, svg, [hidden]"


def is_saved(path: str) -> bool:
    """By its name, or by how a safetensors file begins."""
    if path.lower().endswith(SAVED_SUFFIX):
        return True
    try:
        if path == "-" or not Path(path).is_file():  # A pipe can be read only once.
            return False
        with Path(path).open("rb") as file:
            return file.read(24)[8:] == b'{"__metadata__":'
    except OSError:
        return False


def is_a_file_name(text: str) -> bool:
    """Whether a text that could be prose reads as the name of a document."""
    return (
        len(text) < _LONGEST_NAME
        and "\n" not in text
        and text.lower().endswith(_IN_FOLDERS)
        and text.count(" ") < _MOST_SPACES
    )


def read_documents(given: Sequence[str]) -> str:
    """Several are joined, each under its name. A folder stands for the documents in it."""
    if saved := [path for path in given if is_saved(path)]:
        raise KvsiftError(f"{saved[0]} is a saved document, which cannot be joined or read again.")
    files = [pair for path in given for pair in _files_of(path)]
    if len(files) == 1:
        return require_length(name_of(files[0][0]), _text_of(files[0][0]))
    is_clear, parts, length = len({name for _, name in files}) == len(files), [], 0
    for path, name in files:
        title = (name if is_clear else path).encode(errors="replace").decode()
        parts.append(f"File: {title}\n\n{_text_of(path).strip()}")
        if (length := length + len(parts[-1])) > LONGEST_TEXT:
            break
    return require_length("The text of these files", "\n\n".join(parts))


def _files_of(path: str) -> list[tuple[str, str]]:
    """Each with the name that the model is shown."""
    if path == "-" or not (folder := Path(path)).is_dir():
        return [(path, Path(name_of(path)).name)]
    names = [own.relative_to(folder) for own in sorted(folder.rglob("*")) if own.is_file()]
    # Word keeps a lock file, named ~$, beside an open document.
    names = [own for own in names if not any(part.startswith((".", "~$")) for part in own.parts)]
    taken = [n for n in names if n.suffix.lower() in _IN_FOLDERS and (folder / n).stat().st_size]
    if not taken:
        raise KvsiftError(f"The folder {path} holds no {', '.join(_IN_FOLDERS)} files.")
    if left := sorted(set(names) - set(taken)):
        message = f"Left out {len(left)} of the files in {path}, such as {left[0]}."
        warnings.warn(f"{message} They are empty, or of other kinds.", stacklevel=2)
    return [(str(folder / name), name.as_posix()) for name in taken]


def _text_of(path: str) -> str:
    name, data, lower = name_of(path), read_bytes(path), path.lower()
    if data.startswith(b"%PDF-") or (data and lower.endswith(".pdf")):
        return _pdf_text(name, data)
    if lower.endswith(office.WORD):
        return _html_text(name, office.word_as_html(name, data))
    if lower.endswith(office.WORKBOOKS):
        return _workbook_text(name, office.sheets_of(name, data))
    if lower.endswith(_HTML_SUFFIXES) or (path == "-" and _HTML_START.match(data)):
        if installed("markdownify") and installed("html5lib"):
            return _html_text(name, decoded(name, data))
        warnings.warn(
            f"{name} is read with its markup. To read only its text: "
            "pip install markdownify html5lib",
            stacklevel=2,
        )
    return decoded(name, data)


def _workbook_text(name: str, sheets: office.Sheets) -> str:
    tables = {
        title: "\n".join(
            " | ".join(" ".join(c.split()) for c in row).rstrip(" |") for row in rows if any(row)
        )
        for title, rows in sheets.items()
    }
    if not any(tables.values()):
        raise KvsiftError(f"{name} holds no text.")
    return "\n\n".join(f"Sheet: {title}\n\n{table}" for title, table in tables.items() if table)


def _pdf_text(name: str, data: bytes) -> str:
    require_extra(f"{name} is a PDF, which", "documents", "pypdf")
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It reports each flaw that it mends.
    try:
        pages = list(map(_page_text, pypdf.PdfReader(io.BytesIO(data)).pages))
    except pypdf.errors.FileNotDecryptedError:
        raise KvsiftError(f"{name} needs a password. Save a copy without one.") from None
    except Exception as error:  # A damaged file can raise anything.
        raise KvsiftError(f"Cannot read {name} as a PDF: {first_line(error)}.") from error
    if not any(pages):
        raise KvsiftError(f"{name} holds no text. If it is a scan, run OCR on it first.")
    if blank := pages.count(""):
        warnings.warn(f"{blank} of the {len(pages)} pages of {name} hold no text.", stacklevel=2)
    return "\n\n".join(filter(None, pages)).encode(errors="replace").decode()


def _page_text(page: Any) -> str:
    """A form's values lie outside the page's content, and follow it here."""
    values = {}
    for reference in page.get("/Annots") or ():
        field = reference.get_object()
        while field and "/T" not in field and "/Parent" in field:  # A widget of a field.
            field = field["/Parent"]
        if field and "/T" in field and (value := field.get_inherited("/V")):
            each = value if isinstance(value, list) else [value]
            shown = (own[1:] if type(own).__name__ == "NameObject" else str(own) for own in each)
            values[field["/TU" if "/TU" in field else "/T"]] = (
                "signed" if isinstance(value, dict) else ", ".join(shown)
            )
    lines = [page.extract_text().strip(), *(f"{name}: {value}" for name, value in values.items())]
    return "\n".join(filter(None, lines))


def _html_text(name: str, markup: str) -> str:
    """As Markdown, which keeps headings, lists and tables."""
    from bs4 import BeautifulSoup, Tag
    from markdownify import MarkdownConverter

    with warnings.catch_warnings(action="ignore"):  # Of markup that looks like XML or a name.
        page = BeautifulSoup(require_length(name, markup), "html5lib")
    level: list[Tag] = [page]
    for _ in range(DEEPEST_NESTING + 1):
        level = [child for own in level for child in own.contents if isinstance(child, Tag)]
    if level:
        raise too_deep(name)
    for element in page.select(_UNSEEN):
        element.extract()
    converter = MarkdownConverter(
        strip=["a", "img"], heading_style="atx", escape_asterisks=False, escape_underscores=False
    )
    if not (text := converter.convert_soup(page).strip()):
        raise KvsiftError(f"{name} holds no text. If scripts write it, save it from a browser.")
    return text
