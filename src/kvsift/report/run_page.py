"""Writes a run's page, CSV files, tables and plots into its folder."""

import re
from typing import Any, NamedTuple

from kvsift.evaluate.folder import EXAMPLES, FOR_PRINT, PAGE, RESULTS, Record
from kvsift.io.disk import require_folder, write_atomically
from kvsift.report import tables
from kvsift.report.csv_file import csv_bytes
from kvsift.report.html import Plots, page
from kvsift.report.print_tables import by_task
from kvsift.report.run_plots import run_plots
from kvsift.report.summary import COSTS, Line, Summary, answered

_MAX_CHANGES = 25  # The page shows this many for each setting. examples.csv has them all.
_SCALES = {"score": 100, "difference": 100, "kl": 1, "top1": 100}
_FINER_SCALES = dict.fromkeys(("kl_difference", "logprob", "logprob_difference"), 1)
_FINER_SCALES |= {"base_difference": 100, "base_kl_difference": 1}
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
    "logprob",
    "gate_flops",
)


def results_csv(summary: Summary) -> bytes:
    def cells(line: Line, scales: dict[str, int]) -> dict[str, float | None]:
        return {
            name + end: scale * float(estimate[part]) if (estimate := getattr(line, name)) else None
            for name, scale in scales.items()
            for part, end in enumerate(("", "_low", "_high"))
        }

    rows: list[dict[str, object]] = [
        {
            **{name: getattr(line, name) for name in ("task", "setting", "examples", "failures")},
            **cells(line, _SCALES),
            **{name: line.costs.get(name) for name in COSTS},
            "baseline": summary.baseline,
            "question": summary.manifest["conditions"]["question"],
            "cut_short": None if summary.in_format_1 else line.cut_short,
            "label": summary.name(line.setting),
            "base": summary.bases.get(line.setting),
            **cells(line, _FINER_SCALES),
            "gate_flops": line.costs.get("gate_flops"),
        }
        for lines in summary.tables.values()
        for line in lines
    ]
    return csv_bytes(rows[0], (row.values() for row in rows))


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
    return csv_bytes(["task", "example", "setting", "question", "answers", *_OUTCOME_KEYS], rows)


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


def _write_for_print(summary: Summary, plots: Plots) -> None:
    require_folder(folder := summary.path / FOR_PRINT)
    files: dict[str, bytes] = {}
    for name, table in by_task(summary).items():
        files |= {f"{name}.md": table.markdown(), f"{name}.tex": table.latex()}
        files[f"{name}.csv"] = table.csv()
    for number, (title, plot) in enumerate(plots.items(), start=1):
        name = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")[:100]
        name += f"-{number}" * (f"{name}.svg" in files)
        files |= {f"{name}.svg": plot.svg, f"{name}.pdf": plot.pdf}
    for name, content in files.items():
        write_atomically(folder / name, content)


def write_report(summary: Summary) -> None:
    write_atomically(summary.path / RESULTS, results_csv(summary))
    write_atomically(summary.path / EXAMPLES, examples_csv(summary))
    _write_for_print(summary, plots := run_plots(summary))
    *per_task, overall = tables.score_tables(summary)
    content = page(
        "run.html",
        conditions=tables.conditions(summary),
        findings=tables.findings(summary),
        overall=overall,
        per_task=per_task,
        timings=tables.timing_table(summary),
        refinements=tables.refinement_table(summary),
        plots=plots,
        baseline=summary.name(summary.baseline),
        changes={
            summary.name(setting): changed
            for setting in summary.manifest["settings"]
            if (changed := changes(summary, setting))
        },
        max_changes=_MAX_CHANGES,
        versions=summary.manifest["versions"],
    )
    write_atomically(summary.path / PAGE, content)
