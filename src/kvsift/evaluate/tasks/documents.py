"""The user's documents, with questions from a file or written by the model."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvsift.engine.decode import DEFAULT_DECODING
from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.spreadsheet import in_spreadsheet
from kvsift.io import office
from kvsift.io.documents import read_documents
from kvsift.io.rows import suffix_of
from kvsift.io.text_files import read_text
from kvsift.models.chat_template import thinking_switches
from kvsift.reader.answering import Pipeline
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.workers.local import Loaded

_TABLES = (".csv", ".tsv", *office.WORKBOOKS)
_PASSAGE_CHARACTERS, _AT_ONCE, _MOST_TRIES = 400, 16, 6
_ASK = "Write one short question about a fact that this text states. Write only the question."
_QUESTION = re.compile(r"[^\W\d][^\n.!:?\uff1f\u061f]{8,}[?\uff1f\u061f]")


@dataclass(frozen=True)
class Documents:
    """They are joined as `ask` joins them, and are one task."""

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
            Example(context=context, question=own, shares_context=True, origin=self.name)
            for own in questions
        ]


def questions_in(path: Path) -> list[str]:
    """A line each, or a table's column of that name."""
    is_a_table = suffix_of(path) in _TABLES
    table = is_a_table and in_spreadsheet(path, lambda cells: "question" in map(_plain, cells))
    if is_a_table and not table:
        raise KvsiftError(f"{path}, line 1: no header names a column question.")
    lines = (
        [row["question"] or "" for _, row in table] if table else read_text(str(path)).split("\n")
    )
    if not (questions := list(dict.fromkeys(filter(None, map(str.strip, lines))))):
        raise KvsiftError(f"{path} holds no questions.")
    return questions


def write_questions(
    loaded: Loaded, text: str, known: list[str], count: int, seed: int
) -> list[str]:
    """`known`, and more from passages drawn at random, up to `count` if the model can."""
    off = dict.fromkeys(thinking_switches(loaded.prompts.tokenizer), False)
    prompts, draws = loaded.prompts.given(off), random.Random(repr((seed, len(known))))
    pipeline = Pipeline(loaded.model, prompts, Plan.of("full", None, None), DEFAULT_DECODING)
    found = dict.fromkeys(known)
    for _ in range(_MOST_TRIES * (count - len(known)) // _AT_ONCE + 1):
        if len(found) >= count:
            break
        pairs = [(_passage(text, draws), _ASK) for _ in range(_AT_ONCE)]
        options = AskOptions(max_new_tokens=32, temperature=0.7, seed=draws.getrandbits(32))
        for answer in pipeline.answer(pipeline.questions(pairs, prompts), [], options).answers:
            if question := _QUESTION.search(answer.text):
                found[question[0]] = None
    return list(found)[:count]


def _passage(text: str, draws: random.Random) -> str:
    """Around a place drawn at random, so that the text's ends get their share."""
    while True:
        start = max(0, draws.randrange(len(text)) - _PASSAGE_CHARACTERS // 2)
        if (passage := text[start : start + _PASSAGE_CHARACTERS]).strip():
            return passage


def _plain(cell: str) -> str:
    return cell.strip().lower()
