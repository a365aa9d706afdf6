"""Reads the user's data: a table of questions, a log of requests, or documents to ask about."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.metrics import FOR_USER_DATA
from kvsift.evaluate.tasks.request_log import RefusedRequestError, request_example, request_in
from kvsift.evaluate.tasks.source import text
from kvsift.evaluate.tasks.spreadsheet import column_name, in_spreadsheet
from kvsift.io import office, rows
from kvsift.io.documents import is_a_file_name, read_documents
from kvsift.io.sizes import require_length
from kvsift.io.text_files import read_text

SUFFIXES = (*rows.JSON_LINES, ".json", ".csv", ".tsv", ".parquet")
_SPREADSHEETS = (".csv", ".tsv", *office.WORKBOOKS)
_TABLE_OR_DOCUMENT = (".txt", *office.WORKBOOKS)
_COLUMNS = {
    "context": ("context", "document", "passage", "text"),
    "question": ("question", "query", "input"),
}
_ANSWER_NAME = re.compile(r"answers?(?:[ _]?\d+)?")
_EXPECTED = "context, question and, if you have them, answers"
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ELEMENT = rf"{_QUOTED}|-?[\d.]+(?![\d.])"
_NUMPY_ARRAY = re.compile(rf"\[(?:\s*(?:{_ELEMENT}))+\s*\]")
_NUMPY_REPR = re.compile(r"array\((\[.*?\])(?:,\s*dtype=[^)]*)?\)", re.DOTALL)


@dataclass(frozen=True)
class Documents:
    """The user's documents as one task. They are joined as `kvsift ask` joins them."""

    paths: tuple[Path, ...]
    questions: Path | None = None

    @property
    def name(self) -> str:
        first, others = self.paths[0].resolve().name, len(self.paths) - 1
        return f"{first} and {others} more" if others else first

    @cached_property
    def text(self) -> str:
        return read_documents(list(map(str, self.paths))).strip()

    def examples(self, questions: Sequence[str]) -> list[Example]:
        context = f"{self.text}\n\n"
        return [
            Example(context=context, question=question, shares_context=True, origin=self.name)
            for question in questions
        ]


def questions_in(path: Path) -> list[str]:
    """Reads the distinct questions in a file: one on each line, or a table's `question` column."""
    is_a_spreadsheet = rows.suffix_of(path) in _SPREADSHEETS
    table = is_a_spreadsheet and in_spreadsheet(
        path, lambda row: "question" in map(column_name, row)
    )
    if is_a_spreadsheet and not table:
        raise KvsiftError(f"{path}, line 1: no header names a column question.")
    lines = (
        [row["question"] or "" for _, row in table] if table else read_text(str(path)).split("\n")
    )
    if not (questions := list(dict.fromkeys(filter(None, map(str.strip, lines))))):
        raise KvsiftError(f"{path} holds no questions.")
    return questions


def is_a_table(path: Path) -> bool:
    """Returns whether `path` is a dataset, as opposed to a document."""
    suffix = rows.suffix_of(path)
    if path.is_dir() or suffix not in (*SUFFIXES, *_TABLE_OR_DOCUMENT):
        return False
    return suffix in SUFFIXES or in_spreadsheet(path, _is_header) is not None


def read_dataset(path: Path, metric: str) -> list[Example]:
    require_choice("metric", metric, FOR_USER_DATA)
    # Many rows may name one document, which is read once.
    read = cache(lambda document: read_documents([str(document)]).strip())
    examples, refusals = list[Example](), list[str]()
    for where, row in _rows(path):
        try:
            examples.append(_example(row, where, metric, path.parent, read))
        except RefusedRequestError as error:
            refusals.append(str(error))
    if refusals and not examples:
        raise KvsiftError(f"No request in {path} can be run. The first is {refusals[0]}")
    if refusals:
        left_out = f"Left out {len(refusals)} of the {len(examples) + len(refusals)} requests"
        warnings.warn(f"{left_out}. The first is {refusals[0]}", stacklevel=2)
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
        numbered = enumerate(rows.parsed_json(whole, str(path)), start=1)
        return [(f"{path}, row {number}", row) for number, row in numbered]
    if suffix in (*rows.JSON_LINES, ".json"):
        return rows.in_json_lines(path)
    if (table := in_spreadsheet(path, _is_header)) is None:
        raise KvsiftError(f"{path}, line 1: no header names the columns {_EXPECTED}.")
    return table


def _is_header(cells: list[str]) -> bool:
    return all(any(column_name(cell) in names for cell in cells) for names in _COLUMNS.values())


def _example(
    row: Any, where: str, metric: str, folder: Path, read: Callable[[Path], str]
) -> Example:
    if not isinstance(row, dict):
        raise KvsiftError(f"{where} is not an object with {_EXPECTED}.")
    fields = {column_name(name): value for name, value in row.items()}
    # A Responses request can have `input` and `text`, which are also names of a table's columns.
    texts = [name for name, value in fields.items() if isinstance(value, str)]
    has_answers = any(map(_ANSWER_NAME.fullmatch, fields)) and "input" in texts
    if not (_is_header(texts) or has_answers) and (request := request_in(row)):
        return request_example(request, row.get("url"), where)
    columns = {}
    for column, names in _COLUMNS.items():
        value = next((fields[name] for name in names if name in fields), None)
        if not isinstance(value, str | None):
            raise KvsiftError(f"{where}: the {column} is {type(value).__name__}, not text.")
        if value is None or not require_length(where, value).strip():
            raise KvsiftError(f"{where} has no {column}.")
        columns[column] = re.sub(r"\r\n?", "\n", text(value)).strip()
    if is_a_file_name(columns["context"]):
        columns["context"] = read(_document(folder, columns["context"], where))
    cells = [value for name, value in fields.items() if _ANSWER_NAME.fullmatch(name)]
    return Example(
        context=f"{columns['context']}\n\n",
        question=columns["question"],
        answers=tuple(dict.fromkeys(answer for cell in cells for answer in _answers(cell, where))),
        metric=metric,
        origin=where,
    )


def _document(folder: Path, name: str, where: str) -> Path:
    """Resolves a document's name, only within `folder`, since the table may be untrusted."""
    path = folder / name.replace("\\", "/")
    if not (path.resolve().is_relative_to(folder.resolve()) and path.is_file()):
        raise KvsiftError(f"{where}: the context names {name}, which is no file within {folder}.")
    return path


def _answers(value: Any, where: str) -> list[str]:
    """Parses a cell's answers: a value, a list, SQuAD's dict, or their JSON or pandas text."""
    if isinstance(value, str):
        value = _parsed_cell(value.strip())
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    answers = [item for item in (value if isinstance(value, list) else [value]) if item is not None]
    if not all(isinstance(item, str | int | float) for item in answers):
        raise KvsiftError(f"{where}: the answers are not a text, a number or a list of those.")
    present = (item for item in answers if not (isinstance(item, float) and math.isnan(item)))
    return [answer for item in present if (answer := text(str(item)).strip())]


def _parsed_cell(cell: str) -> Any:
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    literal = _NUMPY_REPR.sub(r"\1", cell)
    if _NUMPY_ARRAY.fullmatch(literal):  # Without commas, Python would join the strings.
        literal = f"[{', '.join(re.findall(_ELEMENT, literal))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(literal)
            return value if isinstance(value, list) or "text" in value else cell
    return cell
