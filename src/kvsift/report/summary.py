"""Reduces a run's records to figures, for each setting on each task and over all tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from kvsift.errors import KvsiftError, require_choice, require_number
from kvsift.evaluate.folder import Record, RunFolder
from kvsift.report.intervals import Estimate, across_tasks, difference_of, mean_of, score_of

ALL_TASKS = "mean of tasks"
COSTS = ("prompt_tokens", "repeated_tokens", "kept_tokens", "cache_bytes", "prefill_flops")


@dataclass(frozen=True, kw_only=True)
class Line:
    """The figures of one setting on one task: a line of a table."""

    task: str
    setting: str
    examples: int
    failures: int
    cut_short: int
    """How many answers reached `max_new_tokens`. They are scored as they stand."""
    score: Estimate | None
    difference: Estimate | None
    """The score minus the baseline's, on the examples that both answered."""
    from_full: Estimate | None
    """The score minus the full cache's, for advice. A pair cut short counts only if it lost."""
    kl: Estimate | None
    top1: Estimate | None
    costs: dict[str, float]
    """The mean of each of `COSTS`. It is empty if no example was answered."""


def answered(records: Sequence[Record], setting: str) -> list[tuple[Record, dict[str, Any]]]:
    """Returns (record, outcome) for each example that `setting` answered."""
    pairs = ((record, record["outcomes"].get(setting, {})) for record in records)
    return [(record, outcome) for record, outcome in pairs if "output" in outcome]


class Summary:
    def __init__(self, folder: RunFolder, baseline: str, tolerance: float) -> None:
        """Reads the run in `folder`. `tolerance` is in points of score."""
        require_number("tolerance", tolerance, 0, 100)
        manifest = folder.manifest()
        if manifest is None:
            raise KvsiftError(f"{folder.path} holds no run: it has no run.json.")
        require_choice("baseline", baseline, manifest["settings"])
        self.manifest, self.baseline, self.tolerance = manifest, baseline, tolerance
        self.path, self.timings = folder.path, folder.timings()
        self.records = {
            task: [record for n in range(len(digests)) if (record := folder.record(task, n))]
            for task, digests in manifest["tasks"].items()
        }
        self.all_records = [record for task in self.records.values() for record in task]

    @cached_property
    def in_format_1(self) -> int:
        """How many records do not say whether their answers were cut short."""
        return sum(record["format"] == 1 for record in self.all_records)

    @cached_property
    def tables(self) -> dict[str, list[Line]]:
        """The lines of each task. The last entry is the overall one."""
        settings = self.manifest["settings"]
        tables = {task: [self._line(task, s) for s in settings] for task in self.records}
        if len(tables) > 1:
            columns = zip(*tables.values(), strict=True)
            tables[ALL_TASKS] = [_mean_line(lines) for lines in columns]
        return tables

    @property
    def overall(self) -> list[Line]:
        return list(self.tables.values())[-1]

    def smallest_within_tolerance(self, surely: bool) -> Line | None:
        """Returns the smallest setting whose score is within the tolerance of the full cache's.

        It must answer as many examples. With `surely`, its whole interval must be within too.
        """
        full = self.overall[0]
        near = [
            line
            for line in self.overall[1:]
            if line.from_full and line.examples >= full.examples
            if line.costs["cache_bytes"] < full.costs["cache_bytes"]
            if 100 * (line.from_full.low if surely else line.from_full.value)
            >= -self.tolerance - 1e-9
        ]
        return min(near, key=_size_then_quality, default=None)

    def _line(self, task: str, setting: str) -> Line:
        records = self.records[task]
        outcomes = [outcome for _, outcome in answered(records, setting)]

        def values(name: str) -> list[float]:
            return [outcome[name] for outcome in outcomes if outcome.get(name) is not None]

        def against(other: str, for_advice: bool = False) -> Estimate | None:
            scores = []
            for record, outcome in answered(records, setting):
                theirs = record["outcomes"].get(other, {})
                if other == setting or theirs.get("score") is None:
                    continue
                is_whole = not (outcome.get("cut_short") or theirs.get("cut_short"))
                if is_whole or not for_advice or outcome["score"] < theirs["score"]:
                    scores.append((outcome["score"], theirs["score"]))
            return difference_of(scores) if scores else None

        measured = setting != "full" and values("kl")
        return Line(
            task=task,
            setting=setting,
            examples=len(outcomes),
            failures=sum("failure" in record["outcomes"].get(setting, {}) for record in records),
            cut_short=sum(outcome.get("cut_short", False) for outcome in outcomes),
            score=score_of(values("score")) if values("score") else None,
            difference=against(self.baseline),
            from_full=against("full", for_advice=True),
            kl=mean_of(values("kl")) if measured else None,
            top1=score_of(values("top1")) if measured else None,
            costs={name: fmean(values(name)) for name in COSTS if outcomes},
        )


def _size_then_quality(line: Line) -> tuple[float, float, float]:
    assert line.from_full is not None
    return line.costs["cache_bytes"], -line.from_full.value, line.kl.value if line.kl else 0


def _mean_line(lines: Sequence[Line]) -> Line:
    """Averages a setting's lines over the tasks. A figure that some task lacks has no mean."""

    def mean(name: str) -> Estimate | None:
        estimates = [getattr(line, name) for line in lines]
        return across_tasks(estimates) if all(estimates) else None

    has_costs = all(line.costs for line in lines)
    return Line(
        task=ALL_TASKS,
        setting=lines[0].setting,
        examples=sum(line.examples for line in lines),
        failures=sum(line.failures for line in lines),
        cut_short=sum(line.cut_short for line in lines),
        **{name: mean(name) for name in ("score", "difference", "from_full", "kl", "top1")},
        costs={name: fmean(line.costs[name] for line in lines) for name in COSTS if has_costs},
    )
