"""Builds examples from the user's documents and a file of questions about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.spreadsheet import column_name, in_spreadsheet
from kvsift.io import office
from kvsift.io.documents import read_documents
from kvsift.io.rows import suffix_of
from kvsift.io.text_files import read_text

_TABLES = (".csv", ".tsv", *office.WORKBOOKS)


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
    is_a_table = suffix_of(path) in _TABLES
    table = is_a_table and in_spreadsheet(path, lambda row: "question" in map(column_name, row))
    if is_a_table and not table:
        raise KvsiftError(f"{path}, line 1: no header names a column question.")
    lines = (
        [row["question"] or "" for _, row in table] if table else read_text(str(path)).split("\n")
    )
    if not (questions := list(dict.fromkeys(filter(None, map(str.strip, lines))))):
        raise KvsiftError(f"{path} holds no questions.")
    return questions
