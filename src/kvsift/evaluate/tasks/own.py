"""The user's own table of contexts, questions and answers, or log of chat requests."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.metrics import FOR_OWN_DATA
from kvsift.evaluate.tasks.requests import request_example, request_in
from kvsift.evaluate.tasks.source import text
from kvsift.evaluate.tasks.spreadsheet import in_spreadsheet
from kvsift.io import office, rows
from kvsift.io.documents import is_a_file_name, read_documents
from kvsift.io.sizes import require_length
from kvsift.io.text_files import read_text

SUFFIXES = (*rows.JSON_LINES, ".json", ".csv", ".tsv", ".parquet")
_EITHER = (".txt", *office.WORKBOOKS)
_NAMES = {
    "context": ("context", "document", "passage", "text"),
    "question": ("question", "query", "input"),
}
_ANSWER_NAME = re.compile(r"answers?(?:[ _]?\d+)?")
_EXPECTED = "context, question and, if you have them, answers"
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ELEMENT = rf"{_QUOTED}|-?[\d.]+(?![\d.])"
_NUMPY_ARRAY = re.compile(rf"\[(?:\s*(?:{_ELEMENT}))+\s*\]")
_NUMPY_REPR = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)


def is_a_table(path: Path) -> bool:
    """Otherwise it is a document."""
    suffix = rows.suffix_of(path)
    if path.is_dir() or suffix not in (*SUFFIXES, *_EITHER):
        return False
    return suffix in SUFFIXES or in_spreadsheet(path, _is_header) is not None


def own_examples(path: Path, metric: str) -> list[Example]:
    require_choice("metric", metric, FOR_OWN_DATA)
    # Many rows may name one document, which is read once.
    read = cache(lambda document: read_documents([str(document)]).strip())
    found = [_example(row, where, metric, path.parent, read) for where, row in _rows(path)]
    examples = [own for own in found if own is not None]
    if len(examples) < len(found):
        left = f"Left out {len(found) - len(examples)} of the {len(found)} requests in {path}"
        warnings.warn(f"{left}, which hold tools or images.", stacklevel=2)
    if not examples:
        raise KvsiftError(f"{path} holds no rows.")
    unlabelled = [example for example in examples if not example.answers]
    if unlabelled and len(unlabelled) < len(examples):
        raise KvsiftError(f"{unlabelled[0].origin} has no answer, though other rows have.")
    return examples


def _rows(path: Path) -> Iterable[tuple[str, Any]]:
    suffix = rows.suffix_of(path)
    if suffix == ".parquet":
        return rows.in_parquet(path)
    if suffix == ".json" and (whole := read_text(str(path))).lstrip().startswith("["):
        found = enumerate(rows.parsed_json(whole, str(path)), start=1)
        return [(f"{path}, row {number}", row) for number, row in found]
    if suffix in (*rows.JSON_LINES, ".json"):
        return rows.in_json_lines(path)
    if (table := in_spreadsheet(path, _is_header)) is None:
        raise KvsiftError(f"{path}, line 1: no header names the columns {_EXPECTED}.")
    return table


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _is_header(cells: list[str]) -> bool:
    return all(any(_plain(cell) in names for cell in cells) for names in _NAMES.values())


def _example(
    row: Any, where: str, metric: str, folder: Path, read: Callable[[Path], str]
) -> Example | None:
    if not isinstance(row, dict):
        raise KvsiftError(f"{where} is not an object with {_EXPECTED}.")
    fields = {_plain(name): value for name, value in row.items()}
    if not _is_header(list(fields)) and (request := request_in(row)):
        return request_example(request, where)
    found = {}
    for wanted, names in _NAMES.items():
        value = next((fields[name] for name in names if name in fields), None)
        if not isinstance(value, str | None):
            raise KvsiftError(f"{where}: the {wanted} is {type(value).__name__}, not text.")
        if value is None or not require_length(where, value).strip():
            raise KvsiftError(f"{where} has no {wanted}.")
        found[wanted] = re.sub(r"\r\n?", "\n", text(value)).strip()
    if is_a_file_name(found["context"]):
        found["context"] = read(_document(folder, found["context"], where))
    cells = [value for name, value in fields.items() if _ANSWER_NAME.fullmatch(name)]
    return Example(
        context=f"{found['context']}\n\n",
        question=found["question"],
        answers=tuple(dict.fromkeys(one for cell in cells for one in _answers(cell, where))),
        metric=metric,
        origin=where,
    )


def _document(folder: Path, name: str, where: str) -> Path:
    """Only from the table's own folder, since a table may be a stranger's."""
    path = folder / name.replace("\\", "/")
    if not (path.resolve().is_relative_to(folder.resolve()) and path.is_file()):
        raise KvsiftError(f"{where}: the context names {name}, which is no file within {folder}.")
    return path


def _answers(value: Any, where: str) -> list[str]:
    """One, or a list: as such, as SQuAD nests it, or as JSON or pandas writes it in a cell."""
    if isinstance(value, str):
        value = _parsed_cell(value.strip())
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    answers = [one for one in (value if isinstance(value, list) else [value]) if one is not None]
    if not all(isinstance(one, str | int | float) for one in answers):
        raise KvsiftError(f"{where}: the answers are not a text, a number or a list of those.")
    given = (one for one in answers if not (isinstance(one, float) and math.isnan(one)))
    return [said for one in given if (said := text(str(one)).strip())]


def _parsed_cell(cell: str) -> Any:
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    spelled = _NUMPY_REPR.sub(r"\1", cell)
    if _NUMPY_ARRAY.fullmatch(spelled):  # It has no commas, and Python would join its texts.
        spelled = f"[{', '.join(re.findall(_ELEMENT, spelled))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(spelled)
            return value if isinstance(value, list) or "text" in value else cell
    return cell
