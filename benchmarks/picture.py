"""Draws the picture in docs/results.md from the recorded scores."""

import csv

import matplotlib
from matplotlib.figure import Figure

from benchmarks.records import ROOT

OURS = "kvsift's default"
# Each run's title, and the setting that stands for each bar.
PANELS = {
    "shapes-rivals": (
        "Eleven shapes of prompt,\nan eighth kept",
        {"full": "Full cache", "linger@0.125": OURS, "kvzip@0.125": "KVzip"}
        | {"trail@0.125": "kvsift's trail"},
    ),
    "before": (
        "A text cut before its question,\na fifteenth kept",
        {"full": "Full cache", "auto@128": OURS, "kvzip@128": "KVzip", "snapkv@128": "SnapKV"},
    ),
}


def main() -> None:
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True)
    for axes, (run, (title, bars)) in zip(panels, PANELS.items(), strict=True):
        with (ROOT / f"benchmarks/results/quality/{run}.csv").open(encoding="utf-8-sig") as file:
            means = {r["setting"]: r for r in csv.DictReader(file) if r["task"] == "mean of tasks"}
        for setting, name in bars.items():
            score, low, high = (float(means[setting][f"score{n}"]) for n in ("", "_low", "_high"))
            colour = "#2166ac" if name == OURS else "#bbbbbb"
            axes.barh(name, score, xerr=[[score - low], [high - score]], color=colour)
        axes.invert_yaxis()
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Mean score out of 100, with 95% intervals", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvsift"}):
        figure.savefig(ROOT / "docs/accuracy.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
