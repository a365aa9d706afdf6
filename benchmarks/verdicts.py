"""What a run of `kvsift tune` found for each question and budget, kept as a CSV file.

The file holds none of the run's text, so it can be published where the documents cannot.
"""

import csv
import hashlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.csv_file import write_csv
from kvsift.evaluate.folder import RunFolder
from kvsift.report.advice import BudgetResult
from kvsift.report.summary import Summary


class Verdict(NamedTuple):
    article: str
    question: str
    """The question's key, from `key_of`."""
    budget: str
    answer: str
    """It is "same", "changed" or "cut short", as `tune` judges it."""
    same_next_token: float
    prompt_tokens: int
    cache_bytes: int


def key_of(question: str) -> str:
    return hashlib.sha256(question.strip().encode()).hexdigest()[:8]


def of_run(folder: Path, article: str) -> Iterator[Verdict]:
    summary = Summary(RunFolder(folder), "full", 0)
    settings = summary.manifest["settings"].items()
    budgets = {label: setting["budget"] for label, setting in settings if setting["budget"]}
    for record in (record for task in summary.records.values() for record in task):
        for label, budget in budgets.items():
            rung = BudgetResult.of([record], label, budget)
            if rung is None or rung.same_next_token is None:
                sys.exit(f"In {folder}, {label} did not both evict and answer every question.")
            yield Verdict(
                article,
                key_of(record["question"]),
                budget,
                "same" if rung.same else "changed" if rung.changed else "cut short",
                round(rung.same_next_token, 4),
                record["outcomes"]["full"]["prompt_tokens"],
                rung.cache_bytes,
            )


def read(path: Path) -> list[Verdict]:
    """Returns nothing if the file is not there yet."""
    lines = path.read_text("utf-8").splitlines()[1:] if path.exists() else []
    return [
        Verdict(article, question, budget, answer, float(share), int(tokens), int(cache_bytes))
        for article, question, budget, answer, share, tokens, cache_bytes in csv.reader(lines)
    ]


def write(path: Path, verdicts: Iterable[Verdict]) -> None:
    write_csv(path, Verdict._fields, verdicts)
