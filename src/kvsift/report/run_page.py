"""Writes a run's page and CSV files into its folder."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvsift.evaluate.folder import EXAMPLES, PAGE, RESULTS, Record
from kvsift.io.disk import write_atomically
from kvsift.report import tables
from kvsift.report.html import page
from kvsift.report.intervals import Estimate
from kvsift.report.run_plots import run_plots
from kvsift.report.summary import COSTS, Summary, answered

_MAX_CHANGES = 25  # The page shows this many for each setting. examples.csv has them all.
_SCALES = {"score": 100, "difference": 100, "kl": 1, "top1": 100}
_OUTCOME_KEYS = (
    "output",
    "failure",
    "score",
    "kl",
    "top1",
    "new_tokens",
    *COSTS,
    "cut_short",
    "same_next_token",
)
# A spreadsheet that splits on anything but commas ignores our quotes, so a cell may begin after
# any separator or line break within a text. Spaces are too common to guard more than an "=".
_BEFORE_A_FORMULA = re.compile(
    r"""(?:\A|(?<=[;|\t\r\n]))(?=(?:[^\S\t\r\n]|")*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
    r"""|\A(?=[\t\r])|(?<=[ :])(?="*=[^\s=])"""
)


def _cell(value: object) -> object:
    """Returns a CSV cell in which a spreadsheet finds no formula to execute."""
    if isinstance(value, float):
        return round(value, 6)
    if not isinstance(value, str):
        return value
    return _BEFORE_A_FORMULA.sub("'", value).replace("\0", "\ufffd")


def _csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([header, *(map(_cell, row) for row in rows)])
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the BOM to see UTF-8.


def results_csv(summary: Summary) -> bytes:
    def cells(estimate: Estimate | None, scale: int) -> list[float | None]:
        return [scale * float(part) for part in estimate] if estimate else [None] * 3

    shared = [summary.baseline, summary.manifest["conditions"]["question"]]
    rows = (
        [
            *(line.task, line.setting, line.examples, line.failures),
            *(c for name, scale in _SCALES.items() for c in cells(getattr(line, name), scale)),
            *map(line.costs.get, COSTS),
            *shared,
            None if summary.in_format_1 else line.cut_short,
        ]
        for lines in summary.tables.values()
        for line in lines
    )
    estimates = [name + end for name in _SCALES for end in ("", "_low", "_high")]
    header = ["task", "setting", "examples", "failures", *estimates, *COSTS]
    return _csv([*header, "baseline", "question", "cut_short"], rows)


def examples_csv(summary: Summary) -> bytes:
    def cell(outcome: dict[str, Any], name: str) -> object:
        value = outcome.get(name)
        is_a_share = name in ("score", "top1", "same_next_token")
        return 100 * value if value is not None and is_a_share else value

    rows = (
        [
            *(task, record["example"] + 1, setting, record["question"]),
            " | ".join(record["answers"]),
            *(cell(outcome, name) for name in _OUTCOME_KEYS),
        ]
        for task, records in summary.records.items()
        for record in records
        for setting, outcome in record["outcomes"].items()
    )
    return _csv(["task", "example", "setting", "question", "answers", *_OUTCOME_KEYS], rows)


class Change(NamedTuple):
    record: Record
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def gain(self) -> float:
        return (self.after["score"] or 0) - (self.before["score"] or 0)


def changes(summary: Summary, setting: str) -> list[Change]:
    """Returns the examples whose score (or, if unlabelled, output) differs from the baseline's."""
    pairs = [
        Change(record, before, record["outcomes"][setting])
        for record, before in answered(summary.all_records, summary.baseline)
        if "output" in record["outcomes"].get(setting, {})
    ]
    differing = [
        change
        for change in pairs
        if change.gain
        or (change.after["score"] is None and change.after["output"] != change.before["output"])
    ]
    return sorted(differing, key=lambda change: (-abs(change.gain), -change.after.get("kl", 0)))


def write_report(summary: Summary) -> None:
    write_atomically(summary.path / RESULTS, results_csv(summary))
    write_atomically(summary.path / EXAMPLES, examples_csv(summary))
    *per_task, overall = tables.score_tables(summary)
    content = page(
        "run.html",
        conditions=tables.conditions(summary),
        findings=tables.findings(summary),
        overall=overall,
        per_task=per_task,
        timings=tables.timing_table(summary),
        plots=run_plots(summary),
        baseline=summary.baseline,
        changes={s: rows for s in summary.manifest["settings"] if (rows := changes(summary, s))},
        max_changes=_MAX_CHANGES,
        versions=summary.manifest["versions"],
    )
    write_atomically(summary.path / PAGE, content)
