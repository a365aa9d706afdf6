"""Each example's figures in one experiment, kept as a CSV file.

The file holds none of the run's text, so it can be published where the data cannot.
"""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from benchmarks.csv_file import write_csv
from kvsift.evaluate.folder import RunFolder
from kvsift.report.intervals import Estimate, difference_of, mean_of
from kvsift.report.summary import Summary

RESULTS = Path(__file__).parent.parent / "results" / "papers"
_MEASURES = (
    "score",
    "kl",
    "logprob",
    "prompt_tokens",
    "kept_tokens",
    "prefill_flops",
    "gate_flops",
)


def gather(run: Path, path: Path) -> None:
    """Writes what a run has measured, finished or not."""
    write_csv(path, ["task", "example", "setting", *_MEASURES], _rows_of(run))


def _rows_of(run: Path) -> Iterator[list[object]]:
    for record in Summary(RunFolder(run), "full", 0).all_records:
        for setting, outcome in record["outcomes"].items():
            if "failure" in outcome:
                sys.exit(f"In {run}, {setting} failed: {outcome['failure']}")
            figures = (round(outcome[n], 5) if n in outcome else None for n in _MEASURES)
            yield [record["task"], record["example"] + 1, setting, *figures]


class Figures:
    """Pools an experiment's tasks, so every example has the same weight."""

    def __init__(self, path: Path) -> None:
        self._rows: dict[str, dict[tuple[str, str], dict[str, str]]] = defaultdict(dict)
        for row in csv.DictReader(path.read_text("utf-8").splitlines() if path.exists() else []):
            self._rows[row["setting"]][row["task"], row["example"]] = row
        self.examples = min(map(len, self._rows.values()), default=0)

    def __contains__(self, setting: str) -> bool:
        return setting in self._rows

    def mean(self, setting: str, measure: str) -> float:
        return fmean(float(row[measure]) for row in self._rows[setting].values())

    def gap(self, setting: str, other: str, measure: str) -> Estimate:
        """Returns the paired difference of `setting` from `other`."""
        pairs = [
            (float(row[measure]), float(self._rows[other][example][measure]))
            for example, row in self._rows[setting].items()
        ]
        if measure == "score":
            return difference_of(pairs)
        return mean_of([ours - theirs for ours, theirs in pairs])
