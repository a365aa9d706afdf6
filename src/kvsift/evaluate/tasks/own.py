"""The user's own file of contexts, questions and answers."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.metrics import FOR_OWN_DATA
from kvsift.evaluate.tasks.source import Source, text
from kvsift.evaluate.tasks.spreadsheet import in_spreadsheet
from kvsift.io import rows
from kvsift.io.text_files import read_text

SUFFIXES = (*rows.JSON_LINES, ".json", ".csv", ".tsv", ".txt", ".parquet")
_NAMES = {
    "context": ("context", "document", "passage", "text"),
    "question": ("question", "query", "input"),
}
_ANSWER_NAME = re.compile(r"answers?(?:[ _]?\d+)?")
_EXPECTED = "context, question and, if you have them, answers"


def own_examples(source: Source, path: Path, metric: str) -> list[Example]:
    require_choice("metric", metric, FOR_OWN_DATA)
    examples = [_example(row, where, metric) for where, row in _rows(path)]
    if not examples:
        raise KvsiftError(f"{path} holds no rows.")
    unlabelled = [example for example in examples if not example.answers]
    if unlabelled and len(unlabelled) < len(examples):
        raise KvsiftError(f"{unlabelled[0].origin} has no answer, though other rows have.")
    return examples[: source.samples]


def _rows(path: Path) -> Iterable[tuple[str, Any]]:
    suffix = rows.suffix_of(path)
    if suffix == ".parquet":
        return rows.in_parquet(path)
    if suffix == ".json" and (whole := read_text(str(path))).lstrip().startswith("["):
        try:
            return [(f"{path}, row {n}", row) for n, row in enumerate(json.loads(whole), start=1)]
        except json.JSONDecodeError as error:
            raise KvsiftError(f"{path}, line {error.lineno} is not JSON: {error.msg}.") from error
    if suffix in (*rows.JSON_LINES, ".json"):
        return rows.in_json_lines(path)
    if suffix not in SUFFIXES:
        raise KvsiftError(f"{path} is not CSV, JSONL or Parquet. Save it as one of those.")
    return in_spreadsheet(path, _is_header, _EXPECTED)


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _is_header(cells: list[str]) -> bool:
    return all(any(_plain(cell) in names for cell in cells) for names in _NAMES.values())


def _example(row: Any, where: str, metric: str) -> Example:
    if not isinstance(row, dict):
        raise KvsiftError(f"{where} is not an object with {_EXPECTED}.")
    fields = {_plain(name): value for name, value in row.items()}
    found = {}
    for wanted, names in _NAMES.items():
        value = next((fields[name] for name in names if name in fields), None)
        if not isinstance(value, str | None):
            raise KvsiftError(f"{where}: the {wanted} is {type(value).__name__}, not text.")
        if value is None or not value.strip():
            raise KvsiftError(f"{where} has no {wanted}.")
        found[wanted] = re.sub(r"\r\n?", "\n", text(value)).strip()
    cells = [value for name, value in fields.items() if _ANSWER_NAME.fullmatch(name)]
    return Example(
        context=f"{found['context']}\n\n",
        question=found["question"],
        answers=tuple(dict.fromkeys(one for cell in cells for one in _answers(cell, where))),
        metric=metric,
        origin=where,
    )


def _answers(value: Any, where: str) -> list[str]:
    """One, or a list: as such, as SQuAD nests it, or as JSON or pandas writes it in a cell."""
    if isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value.strip())
                break
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    answers = [one for one in (value if isinstance(value, list) else [value]) if one is not None]
    if not all(isinstance(one, str | int | float) for one in answers):
        raise KvsiftError(f"{where}: the answers are not a text, a number or a list of those.")
    return [said for one in answers if (said := text(str(one)).strip())]
