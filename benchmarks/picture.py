"""Draws the README's picture from the recorded scores."""

import csv

import matplotlib
from matplotlib.figure import Figure

from benchmarks.records import ROOT

PANELS = {"auto-in-view": "Cut with the question in view", "auto-before": "Cut before the question"}
BARS = {
    "full": "Full cache",
    "auto@128": "kvsift auto",
    "kvpress:kvzip@128": "kvpress KVzip",
    "kvpress:snapkv@128": "kvpress SnapKV",
    "kvpress:ada-expected-attention@128": "kvpress Ada-KV over\nExpected Attention",
}


def main() -> None:
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True, sharey=True)
    for axes, (run, title) in zip(panels, PANELS.items(), strict=True):
        with (ROOT / f"benchmarks/results/quality/{run}.csv").open(encoding="utf-8-sig") as file:
            means = {r["setting"]: r for r in csv.DictReader(file) if r["task"] == "mean of tasks"}
        for setting, name in BARS.items():
            score, low, high = (float(means[setting][f"score{n}"]) for n in ("", "_low", "_high"))
            colour = "#2166ac" if setting.startswith("auto") else "#bbbbbb"
            axes.barh(name, score, xerr=[[score - low], [high - score]], color=colour)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Mean score from 128 of about 2,000 tokens, with 95% intervals", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvsift"}):
        figure.savefig(ROOT / "docs/accuracy.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
