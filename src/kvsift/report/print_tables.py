"""Lays a run out as a paper would, in tables of settings by tasks, as Markdown, LaTeX and CSV."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvsift.report.csv_file import csv_bytes
from kvsift.report.intervals import Estimate
from kvsift.report.short_names import short_settings, short_tasks
from kvsift.report.summary import ALL_TASKS, Line, Summary
from kvsift.report.tables import conditions

_IN_LATEX = {sign: rf"\{sign}" for sign in "&%$#_{}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
_IN_LATEX |= {
    sign: rf"\text{name}{{}}"
    for sign, name in zip(
        "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
    )
}


class Column(NamedTuple):
    title: str
    values: list[float | Estimate | None]
    """One for each setting. An `Estimate` is shown with its interval."""
    format: str


@dataclass(frozen=True)
class PrintTable:
    caption: str
    settings: list[str]
    columns: list[Column]

    def markdown(self) -> bytes:
        header, *rows = self._cells(_markdown_text, minus="\u2212")
        rule = ["---", *["---:"] * len(self.columns)]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
        return _file(*lines, "", _markdown_text(self.caption))

    def latex(self) -> bytes:
        header, *rows = (rf"{' & '.join(row)} \\" for row in self._cells(_latex_text, minus="$-$"))
        return _file(
            r"% This needs \usepackage{booktabs}.",
            rf"% {_one_line(self.caption)}",
            rf"\begin{{tabular}}{{l{'r' * len(self.columns)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
        )

    def csv(self) -> bytes:
        """Returns the figures as numbers, with each end of an interval in a column of its own."""
        columns: list[list[object]] = [["Setting", *self.settings]]
        for title, values, _ in self.columns:
            if not any(isinstance(value, Estimate) for value in values):
                columns.append([title, *values])
                continue
            for part, end in enumerate(("", ", low", ", high")):
                parts = (value[part] if isinstance(value, Estimate) else None for value in values)
                columns.append([title + end, *parts])
        header, *rows = zip(*columns, strict=True)
        return csv_bytes(map(str, header), rows)

    def _cells(self, escaped: Callable[[str], str], minus: str) -> Iterator[list[str]]:
        def shown(value: float | Estimate | None, format: str) -> str:
            if isinstance(value, Estimate):
                return "{} ({} to {})".format(*(shown(part, format) for part in value))
            return "" if value is None else f"{value:{format}}".replace("-", minus)

        yield ["Setting", *(escaped(column.title) for column in self.columns)]
        for row, setting in enumerate(self.settings):
            yield [escaped(setting), *(shown(c.values[row], c.format) for c in self.columns)]


def _file(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _one_line(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!])", r"\\\1", _one_line(text))


def _latex_text(text: str) -> str:
    return "".join(_IN_LATEX.get(sign, sign) for sign in _one_line(text))


class _Measure(NamedTuple):
    caption: str
    scale: int
    format: str
    differences: tuple[str, str | None]
    """The fields of `Line` that compare it with the baseline's, and with the base's."""


_MEASURES = {
    "score": _Measure("Scores out of 100", 100, ".1f", ("difference", "base_difference")),
    "kl": _Measure(
        "KL from the full cache, in nats", 1, ".3f", ("kl_difference", "base_kl_difference")
    ),
    "logprob": _Measure(
        "The right option's log-probability", 1, ".3f", ("logprob_difference", None)
    ),
}
_COSTS = {
    "KV tokens": ("kept_tokens", 1, ",.1f"),
    "Prefill GFLOPs": ("prefill_flops", 1e9, ",.1f"),
    "Gate's GFLOPs": ("gate_flops", 1e9, ",.3f"),
}


def by_task(summary: Summary) -> dict[str, PrintTable]:
    """Returns a table for each measure that the run has, by the measure's name."""
    settings = short_settings(summary.name(line.setting) for line in summary.overall)
    tasks = short_tasks(summary.records)
    titles = tasks.names | {ALL_TASKS: "Mean"}
    baseline = settings.names[summary.name(summary.baseline)]
    shared = "; ".join([*settings.shared, *tasks.shared])
    tables = {}
    for name, measure in _MEASURES.items():
        columns = []
        for task, lines in summary.tables.items():
            means = (mean.value if mean else None for mean in _scaled(lines, name, measure))
            columns.append(Column(titles[task], [*means], measure.format))
        if not (columns := _with_values(columns)):
            continue
        for against, field in zip((baseline, "its base"), measure.differences, strict=True):
            gaps = _scaled(summary.overall, field, measure) if field else []
            columns.append(Column(f"Against {against}", [*gaps], f"+{measure.format}"))
        for title, (cost, unit, format) in _COSTS.items() if name == "score" else ():
            costs = [line.costs.get(cost) for line in summary.overall]
            columns.append(Column(title, [n / unit if n else None for n in costs], format))
        caption = f"{measure.caption}{f', with {shared}' * bool(shared)}. {conditions(summary)}"
        tables[name] = PrintTable(caption, list(settings.names.values()), _with_values(columns))
    return tables


def _scaled(lines: list[Line], field: str, measure: _Measure) -> list[Estimate | None]:
    estimates = (getattr(line, field) for line in lines)
    return [e and Estimate(*(measure.scale * float(part) for part in e)) for e in estimates]


def _with_values(columns: list[Column]) -> list[Column]:
    return [column for column in columns if any(value is not None for value in column.values)]
