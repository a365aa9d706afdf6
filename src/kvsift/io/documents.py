"""Reads the files that a question is about: text, PDF, HTML, Word or Excel."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from kvsift.errors import KvsiftError, installed
from kvsift.io import office, pages
from kvsift.io.sizes import LONGEST_TEXT, require_length
from kvsift.io.text_files import decoded, name_of, read_bytes

SAVED_SUFFIX = ".kvsift"

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)\b", re.IGNORECASE)
_SUFFIXES: tuple[str, ...] = (".txt", ".text", ".md", ".markdown", ".rst", ".csv", ".tsv", ".pdf")
_SUFFIXES += (*_HTML_SUFFIXES, *office.WORD, *office.WORKBOOKS)
_LONGEST_NAME, _MAX_SPACES = 256, 8


def is_saved(path: str) -> bool:
    """Returns whether `path` is a saved document, by its suffix or its safetensors header."""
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
    """Returns whether `text` looks like a document's file name, and not like prose."""
    return (
        len(text) < _LONGEST_NAME
        and "\n" not in text
        and text.lower().endswith(_SUFFIXES)
        and text.count(" ") < _MAX_SPACES
    )


def read_documents(paths: Sequence[str]) -> str:
    """Returns the text of files and folders. Several files are joined, each under its name."""
    if saved := [path for path in paths if is_saved(path)]:
        raise KvsiftError(f"{saved[0]} is a saved document, which cannot be joined or read again.")
    files = [pair for path in paths for pair in _files_of(path)]
    if len(files) == 1:
        return require_length(name_of(files[0][0]), _text_of(files[0][0]))
    names_differ, parts, length = len({name for _, name in files}) == len(files), [], 0
    for path, name in files:
        title = (name if names_differ else path).encode(errors="replace").decode()
        parts.append(f"File: {title}\n\n{_text_of(path).strip()}")
        if (length := length + len(parts[-1])) > LONGEST_TEXT:
            break
    return require_length("The text of these files", "\n\n".join(parts))


def _files_of(path: str) -> list[tuple[str, str]]:
    """Returns the path of each file, and the name that the model is shown for it."""
    if path == "-" or not (folder := Path(path)).is_dir():
        return [(path, Path(name_of(path)).name)]
    names = [file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file()]
    # Word keeps a lock file, whose name starts with ~$, beside an open document.
    names = [name for name in names if not any(part.startswith((".", "~$")) for part in name.parts)]
    readable = [n for n in names if n.suffix.lower() in _SUFFIXES and (folder / n).stat().st_size]
    if not readable:
        raise KvsiftError(f"The folder {path} holds no {', '.join(_SUFFIXES)} files.")
    if skipped := sorted(set(names) - set(readable)):
        message = f"Left out {len(skipped)} of the files in {path}, such as {skipped[0]}."
        warnings.warn(f"{message} They are empty, or of other kinds.", stacklevel=2)
    return [(str(folder / name), name.as_posix()) for name in readable]


def _text_of(path: str) -> str:
    name, data, lower = name_of(path), read_bytes(path), path.lower()
    if data.startswith(b"%PDF-") or (data and lower.endswith(".pdf")):
        return pages.pdf_text(name, data)
    if lower.endswith((*office.WORD, *office.WORKBOOKS)):
        read = office.word_text if lower.endswith(office.WORD) else office.workbook_text
        if not (text := read(name, data)):
            raise KvsiftError(f"{name} holds no text.")
        return text
    if lower.endswith(_HTML_SUFFIXES) or (path == "-" and _HTML_START.match(data)):
        if all(map(installed, pages.HTML_MODULES)):
            return pages.html_text(name, require_length(name, decoded(name, data, is_a_page=True)))
        advice = f"To read only its text: pip install {' '.join(pages.HTML_MODULES)}"
        warnings.warn(f"{name} is read with its markup. {advice}", stacklevel=2)
    return decoded(name, data)
