"""Reduces a run's records to figures, for each setting on each task and over all tasks."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any

from kvsift.errors import KvsiftError, require_choice, require_number
from kvsift.evaluate.folder import UNREPEATED, Record, RunFolder, label_of
from kvsift.eviction.spelling import unrefined, unwrapped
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
    kl_difference: Estimate | None
    """The KL minus the baseline's, if the baseline is not the full cache."""
    logprob: Estimate | None
    """In multiple choice, the right option's log-probability among the options."""
    logprob_difference: Estimate | None
    base_difference: Estimate | None
    """For a policy that wraps another of the run's, the score minus that one's."""
    base_kl_difference: Estimate | None
    costs: dict[str, float]
    """The mean of each of `COSTS` and of `gate_flops`. It is empty if no example was answered."""


_ESTIMATES = [entry.name for entry in fields(Line) if entry.type == Estimate | None]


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
        baseline = label_of(baseline)
        require_choice("baseline", baseline, manifest["settings"])
        self.manifest, self.baseline, self.tolerance = manifest, baseline, tolerance
        self.path, self.timings = folder.path, folder.timings()
        self.records = {
            task: [record for n in range(len(digests)) if (record := folder.record(task, n))]
            for task, digests in manifest["tasks"].items()
        }
        self.all_records = [record for task in self.records.values() for record in task]

    def name(self, setting: str) -> str:
        """Returns what tables call a setting. Beside a repetition, `full` would read as one."""
        repeats = any("repeat:" in label for label in self.manifest["settings"])
        return UNREPEATED if setting == "full" and repeats else setting

    @cached_property
    def bases(self) -> dict[str, str]:
        """Maps each setting that wraps a policy to that policy's setting, if the run has it."""
        settings, bases = self.manifest["settings"], {}
        for label, setting in settings.items():
            policy = setting["policy"]
            if (wrapped := unwrapped(policy)) and wrapped.base:
                base = unrefined(policy) or wrapped.base.strip()
                bases[label] = base + label.removeprefix(policy)
        return {label: base for label, base in bases.items() if base in settings}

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
            with_choices = {
                line.task for lines in tables.values() for line in lines if line.logprob
            }
            tables[ALL_TASKS] = [_mean_line(lines, with_choices) for lines in columns]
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

        def gap_from(other: str | None, name: str) -> Estimate | None:
            pairs = [
                (outcome.get(name), record["outcomes"].get(other, {}).get(name))
                for record, outcome in answered(records, setting)
            ]
            gaps = [ours - theirs for ours, theirs in pairs if None not in (ours, theirs)]
            return mean_of(gaps) if gaps and other != setting else None

        def against(other: str | None, for_advice: bool = False) -> Estimate | None:
            scores = []
            for record, outcome in answered(records, setting):
                theirs = record["outcomes"].get(other, {})
                if other == setting or theirs.get("score") is None:
                    continue
                is_whole = not (outcome.get("cut_short") or theirs.get("cut_short"))
                if is_whole or not for_advice or outcome["score"] < theirs["score"]:
                    scores.append((outcome["score"], theirs["score"]))
            return difference_of(scores) if scores else None

        measured, base = setting != "full" and values("kl"), self.bases.get(setting)
        costs = {name: fmean(values(name)) for name in (*COSTS, "gate_flops") if values(name)}
        return Line(
            task=task,
            setting=setting,
            examples=len(outcomes),
            failures=sum("failure" in record["outcomes"].get(setting, {}) for record in records),
            cut_short=sum(outcome.get("cut_short", False) for outcome in outcomes),
            score=score_of(values("score")) if values("score") else None,
            difference=against(self.baseline),
            from_full=against("full", for_advice=True),
            kl=mean_of(values("kl"), least=0) if measured else None,
            top1=score_of(values("top1")) if measured else None,
            kl_difference=None if self.baseline == "full" else gap_from(self.baseline, "kl"),
            logprob=mean_of(values("logprob")) if values("logprob") else None,
            logprob_difference=gap_from(self.baseline, "logprob"),
            base_difference=against(base),
            base_kl_difference=gap_from(base, "kl"),
            costs=costs,
        )


def _size_then_quality(line: Line) -> tuple[float, float, float]:
    assert line.from_full is not None
    return line.costs["cache_bytes"], -line.from_full.value, line.kl.value if line.kl else 0


def _mean_line(lines: Sequence[Line], with_choices: set[str]) -> Line:
    """Averages a setting's lines over the tasks. A figure that some task lacks has no mean.

    The log-probability is the exception: it is averaged over the multiple-choice tasks.
    """

    def mean(name: str) -> Estimate | None:
        tasks = [line for line in lines if line.task in with_choices or "logprob" not in name]
        estimates = [getattr(line, name) for line in tasks]
        return across_tasks(estimates) if estimates and all(estimates) else None

    costs = [name for name in lines[0].costs if all(name in line.costs for line in lines)]
    return Line(
        task=ALL_TASKS,
        setting=lines[0].setting,
        examples=sum(line.examples for line in lines),
        failures=sum(line.failures for line in lines),
        cut_short=sum(line.cut_short for line in lines),
        **{name: mean(name) for name in _ESTIMATES},
        costs={name: fmean(line.costs[name] for line in lines) for name in costs},
    )
