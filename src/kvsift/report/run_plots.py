"""Plots a run: score against each swept option, cost against length, and needle heatmaps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsift.evaluate.folder import Record
from kvsift.report.html import Plots, drawing
from kvsift.report.short_names import SWEPT, short_settings
from kvsift.report.summary import Line, Summary, answered

_OPTION = re.compile(r"""(?<=[(,])(\w+)=("[^"]*"|'[^']*'|[^,()]*)""")
_LENGTH_BINS = 12
_HEATMAPS_ACROSS = 3
_MARKERS = "osD^v"
_NAME_WIDTH = 32  # In characters.
_HEIGHT, _LEGEND_LINE = 3.6, 0.18  # In inches.

Series = dict[str, list[tuple[str, Line]]]
"""Maps a label with one option blanked out to that option's values, each with its line."""


def run_plots(summary: Summary) -> Plots:
    plots: Plots = {}
    for option, series in swept(summary).items():
        for measure in ("score", "kl"):
            if any(getattr(line, measure) for points in series.values() for _, line in points):
                title = f"{'Score' if measure == 'score' else 'KL'} against {option}"
                with drawing(plots, title, 8, _HEIGHT) as figure:
                    _against_option(figure.subplots(), option, series, measure, summary)
    settings = [s for s in summary.manifest["settings"] if answered(summary.all_records, s)]
    if settings:
        with drawing(plots, "Cache and prefill FLOPs against prompt length", 10, _HEIGHT) as figure:
            _against_length(list(figure.subplots(1, 2)), summary, settings)
    for task, records in summary.records.items():
        if records and "depth" in records[0]["facets"]:
            _heatmaps(plots, summary, task, [s for s in settings if answered(records, s)])
    return plots


def swept(summary: Summary) -> dict[str, Series]:
    """Returns each option that takes several values among otherwise equal settings."""
    groups: dict[str, Series] = defaultdict(lambda: defaultdict(list))
    for line in summary.overall:
        setting = summary.manifest["settings"][line.setting]
        for option, value, rest in _options(setting, line.setting):
            groups[option][rest].append((value, line))
    several = {o: {r: p for r, p in series.items() if len(p) > 1} for o, series in groups.items()}
    return {option: series for option, series in several.items() if series}


def _options(setting: dict[str, Any], label: str) -> Iterator[tuple[str, str, str]]:
    if budget := setting["budget"]:
        yield "budget", budget, label.replace(f"{setting['policy']}@{budget}", setting["policy"], 1)
    for option in _OPTION.finditer(label):
        yield option[1], option[2], f"{label[: option.start(2)]}{SWEPT}{label[option.end(2) :]}"


def _style(number: int) -> dict[str, Any]:
    return {"color": f"C{number % 10}", "marker": _MARKERS[number // 10 % 5], "markersize": 4}


def _wrapped(name: str) -> str:
    """Breaks a long name into lines, after commas, colons and spaces."""
    lines = [""]
    for part in re.split(r"(?<=[,: ])", name):
        if lines[-1] and len(lines[-1] + part) > _NAME_WIDTH:
            lines.append("")
        lines[-1] += part
    return "\n".join(lines)


def _legend(axes: Axes) -> None:
    """Draws the legend beside the axes. What all its entries share is said once, as its title."""
    handles, labels = axes.get_legend_handles_labels()
    names, shared = short_settings(labels)
    entries, title = [_wrapped(names[label]) for label in labels], "\n".join(map(_wrapped, shared))
    lines = sum(text.count("\n") + 1 for text in (title, *entries))
    cast(Figure, axes.figure).set_figheight(max(_HEIGHT, _LEGEND_LINE * (lines + 2)))
    axes.legend(
        handles,
        entries,
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        title_fontsize=8,
        alignment="left",
    )


def _against_option(
    axes: Axes, option: str, series: Series, measure: str, summary: Summary
) -> None:
    values = list(dict.fromkeys(value for points in series.values() for value, _ in points))
    numeric = all(re.fullmatch(r"\d*\.?\d+", value) for value in values)
    values.sort(key=lambda value: float(value) if numeric else 0)
    scale = 100 if measure == "score" else 1
    for number, (name, points) in enumerate(series.items()):
        shift = 0.3 * ((number + 0.5) / len(series) - 0.5)  # This keeps the error bars apart.
        drawn = sorted((values.index(v), e) for v, line in points if (e := getattr(line, measure)))
        bars = [[e.value - e.low for _, e in drawn], [e.high - e.value for _, e in drawn]]
        axes.errorbar(
            [index + shift for index, _ in drawn],
            [scale * e.value for _, e in drawn],
            [[scale * min(max(0, bar), 1e3) for bar in side] for side in bars],
            label=name,
            linestyle="-" if numeric or option == "budget" else "",
            elinewidth=0.7,
            **_style(number),
        )
    if measure == "score" and (full := summary.overall[0].score):
        axes.axhline(scale * full.value, color="0.3", linestyle="--", label=summary.name("full"))
    axes.set_xticks(range(len(values)), values)
    axes.set(
        xlabel=option, ylabel="score" if measure == "score" else "KL from the full cache, nats"
    )
    _legend(axes)


def _against_length(panels: list[Axes], summary: Summary, settings: list[str]) -> None:
    costs = ("cache_bytes", 2**20, "cache, MiB"), ("prefill_flops", 1e9, "prefill GFLOPs")
    for number, setting in enumerate(settings):
        outcomes = [outcome for _, outcome in answered(summary.all_records, setting)]
        lengths = [outcome["prompt_tokens"] for outcome in outcomes]
        shortest, width = min(lengths), max(lengths) - min(lengths) + 1
        bins = defaultdict(list)
        for length, outcome in zip(lengths, outcomes, strict=True):
            bins[(length - shortest) * _LENGTH_BINS // width].append(outcome)
        groups = [bins[index] for index in sorted(bins)]
        for axes, (name, unit, label) in zip(panels, costs, strict=True):
            x, y = (
                [fmean(o[n] for o in group) for group in groups] for n in ("prompt_tokens", name)
            )
            axes.plot(x, [mean / unit for mean in y], label=summary.name(setting), **_style(number))
            axes.set(xlabel="prompt tokens", ylabel=label)
    for axes in panels:
        axes.set_ylim(bottom=0)
    _legend(panels[1])


def needle_grid(
    records: Sequence[Record], setting: str
) -> tuple[list[int], list[int], list[list[float]]]:
    """Returns the lengths, the depths, and mean scores [depths, lengths], NaN where none ran."""
    lengths, depths = (sorted({r["facets"][f] for r in records}) for f in ("length", "depth"))
    cells = defaultdict(list)
    for record, outcome in answered(records, setting):
        cells[record["facets"]["depth"], record["facets"]["length"]].append(100 * outcome["score"])
    grid = [[fmean(cells[depth, n] or [float("nan")]) for n in lengths] for depth in depths]
    return lengths, depths, grid


def _heatmaps(plots: Plots, summary: Summary, task: str, settings: list[str]) -> None:
    if not settings:
        return
    records, (names, shared) = summary.records[task], short_settings(map(summary.name, settings))
    across = min(_HEATMAPS_ACROSS, len(settings))
    down = -(-len(settings) // across)
    with drawing(plots, f"Needles found: {task}", 3.2 * across + 0.6, 2.8 * down) as figure:
        for number, setting in enumerate(settings, start=1):
            lengths, depths, grid = needle_grid(records, setting)
            axes = figure.add_subplot(down, across, number)
            image = axes.imshow(grid, cmap="viridis", vmin=0, vmax=100, aspect="auto")
            axes.set_xticks(
                range(len(lengths)), map(str, lengths), rotation=45 * (len(lengths) > 5)
            )
            axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
            mean = fmean(100 * outcome["score"] for _, outcome in answered(records, setting))
            axes.set_title(f"{_wrapped(names[summary.name(setting)])}\nmean {mean:.1f}", size=9)
            axes.set(xlabel="length", ylabel="depth")
        if shared:
            figure.suptitle("; ".join(shared), size=9, wrap=True)
        figure.colorbar(image, ax=figure.axes, label="score", shrink=1 / down)
