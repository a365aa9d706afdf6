"""The text of the files that a question is about: plain text, PDF or HTML, one or several."""

import io
import logging
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from kvsift.errors import KvsiftError, first_line, installed, require_extra
from kvsift.io.text_files import decoded, name_of, read_bytes

SAVED_SUFFIX = ".kvsift"

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)\b", re.IGNORECASE)
_CHARSET = re.compile(rb"<(meta[^>]+charset|\?xml[^>]+encoding)\s*=", re.IGNORECASE)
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


def read_documents(paths: Sequence[str]) -> str:
    """Several are joined, each under its name."""
    if saved := [path for path in paths if is_saved(path)]:
        raise KvsiftError(f"{saved[0]} is a saved document, which cannot be joined or read again.")
    if len(paths) == 1:
        return _text_of(paths[0])
    names = [Path(name_of(path)).name for path in paths]
    names = names if len(set(names)) == len(names) else list(paths)
    titles = (name.encode(errors="replace").decode() for name in names)
    pairs = zip(titles, map(_text_of, paths), strict=True)
    return "\n\n".join(f"File: {title}\n\n{text.strip()}" for title, text in pairs)


def _text_of(path: str) -> str:
    name, data = name_of(path), read_bytes(path)
    if data.startswith(b"%PDF-") or (data and path.lower().endswith(".pdf")):
        return _pdf_text(name, data)
    if path.lower().endswith(_HTML_SUFFIXES) or (path == "-" and _HTML_START.match(data)):
        if installed("markdownify"):
            return _html_text(name, data)
        warnings.warn(
            f"{name} is read with its markup. To read only its text: pip install markdownify",
            stacklevel=2,
        )
    return decoded(name, data)


def _pdf_text(name: str, data: bytes) -> str:
    require_extra(f"{name} is a PDF, which", "documents", "pypdf")
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It reports each flaw that it mends.
    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(data)).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise KvsiftError(f"{name} needs a password. Save a copy without one.") from None
    except Exception as error:  # A damaged file can raise anything.
        raise KvsiftError(f"Cannot read {name} as a PDF: {first_line(error)}.") from error
    if not any(pages):
        raise KvsiftError(f"{name} holds no text. If it is a scan, run OCR on it first.")
    if blank := pages.count(""):
        warnings.warn(f"{blank} of the {len(pages)} pages of {name} hold no text.", stacklevel=2)
    return "\n\n".join(filter(None, pages)).encode(errors="replace").decode()


def _html_text(name: str, data: bytes) -> str:
    """As Markdown, which keeps headings, lists and tables."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    converter = MarkdownConverter(
        strip=["a", "img"], heading_style="atx", escape_asterisks=False, escape_underscores=False
    )
    declares = _CHARSET.search(data[:2048]) and not _is_utf_8(data)
    try:
        with warnings.catch_warnings(action="ignore"):  # Of markup that looks like XML or a name.
            page = BeautifulSoup(data if declares else decoded(name, data), "html.parser")
        for element in page.select(_UNSEEN):
            element.extract()
        text = converter.convert_soup(page).strip()
    except RecursionError:
        raise KvsiftError(f"{name} nests its elements too deeply to be read.") from None
    if not text:
        raise KvsiftError(f"{name} holds no text. If scripts write it, save it from a browser.")
    return re.sub(r"\r\n?", "\n", text)


def _is_utf_8(data: bytes) -> bool:
    """A page that an editor saved again often still declares its old encoding."""
    return data.decode(errors="ignore").encode() == data
