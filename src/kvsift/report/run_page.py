"""Writes a run's page and CSV files into its folder."""

from typing import Any, NamedTuple

from kvsift.evaluate.folder import EXAMPLES, PAGE, RESULTS, Record, RunFolder
from kvsift.io.disk import write_whole
from kvsift.report import tables
from kvsift.report.csv_files import examples_csv, results_csv
from kvsift.report.html import page
from kvsift.report.run_plots import run_plots
from kvsift.report.summary import Summary, answered

_MAX_CHANGES = 25  # The page shows this many for each setting. examples.csv has them all.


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


def write_report(summary: Summary, folder: RunFolder) -> None:
    write_whole(folder.path / RESULTS, results_csv(summary))
    write_whole(folder.path / EXAMPLES, examples_csv(summary))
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
    write_whole(folder.path / PAGE, content)
