"""Writing a run's report into its folder."""

from typing import Any, NamedTuple

from kvsift.evaluate.folder import EXAMPLES, PAGE, RESULTS, Record, RunFolder
from kvsift.io.disk import write_whole
from kvsift.report import tables
from kvsift.report.csv_files import examples_csv, results_csv
from kvsift.report.html import page
from kvsift.report.run_plots import run_plots
from kvsift.report.summary import Summary, answered

_MOST_CHANGES = 25  # For each setting. examples.csv has them all.


class Change(NamedTuple):
    record: Record
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def gain(self) -> float:
        return (self.after["score"] or 0) - (self.before["score"] or 0)


def changes(summary: Summary, setting: str) -> list[Change]:
    """Where the score differs from the baseline's or, with no labels, the output. Largest first."""
    found = [
        Change(record, record["outcomes"][summary.baseline], outcome)
        for records in summary.records.values()
        for record, outcome in answered(
            [r for r, _ in answered(records, summary.baseline)], setting
        )
    ]
    differing = [
        change
        for change in found
        if change.gain
        or (change.after["score"] is None and change.after["output"] != change.before["output"])
    ]
    return sorted(differing, key=lambda change: (-abs(change.gain), -change.after.get("kl", 0)))


def write_report(summary: Summary, folder: RunFolder) -> None:
    write_whole(folder.path / RESULTS, results_csv(summary))
    write_whole(folder.path / EXAMPLES, examples_csv(summary))
    *each_task, overall = tables.score_tables(summary)
    content = page(
        "run.html",
        conditions=tables.conditions(summary),
        findings=tables.findings(summary),
        overall=overall,
        each_task=each_task,
        timings=tables.timing_table(summary),
        plots=run_plots(summary),
        baseline=summary.baseline,
        changes={s: found for s in summary.manifest["settings"] if (found := changes(summary, s))},
        most_changes=_MOST_CHANGES,
        versions=summary.manifest["versions"],
    )
    write_whole(folder.path / PAGE, content)
