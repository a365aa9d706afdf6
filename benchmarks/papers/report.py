"""Turns the experiments' figures into the tables of docs/papers.md."""

from collections.abc import Iterator, Mapping

from benchmarks.papers.experiments import BUDGET, CHOSEN, KNORM, NEIGHBOURS, READINGS, graphkv
from benchmarks.papers.figures import Figures
from benchmarks.tables import table

# The papers' own differences. GraphKV's are Llama-3-8B's, from its Tables 1 and 2 and Figure 4.
# PartRep's are Qwen2.5-3B's, averaged over the six multiple-choice tasks of its Table 1.
_LONGBENCH_ROWS = {
    "KNorm": (KNORM, "decay", "+9.1"),
    "SnapKV": ("snapkv", "decay", "+0.4; +1.2 in Table 2"),
    "PyramidKV": ("pyramidkv", "decay", "+0.5"),
    "SnapKV, enhancing": ("snapkv", "enhance", "+0.1"),
    "SnapKV, evicting": ("snapkv", "evict", "\u221219.8"),
    "`auto`": ("auto", "decay", ""),
}
_NEEDLE_ROWS = {
    "SnapKV": ("snapkv", "decay", "+8.2"),
    "PyramidKV": ("pyramidkv", "decay", "+6.6"),
    "`auto`": ("auto", "decay", ""),
}
_GATE, _RANDOM = "repeat:partrep(selector=gate)", "repeat:partrep(selector=random)"
_PARTREP_ROWS = {
    "`full`": ("repeat:full", "full", "+1.3"),
    "The gate": (_GATE, "full", "+1.4"),
    "Random tokens": (_RANDOM, "full", ""),
    "`auto`": ("repeat:auto", "full", ""),
    "The gate, against random tokens": (_GATE, _RANDOM, ""),
    "The gate, against `full`": (_GATE, "repeat:full", "+0.1"),
}


def _label(policy: str) -> str:
    return f"{policy}@{BUDGET}"


def choice(figures: Figures) -> str:
    """Returns the reading with the best score, unless one that the paper states ties with it.

    Two tie if the interval of their paired difference holds zero. KL does not decide, because a
    coefficient near 0 would win on it by doing nothing.
    """
    labels = {reading: _label(graphkv("snapkv", reading)) for reading in READINGS.values()}
    ranked = sorted(labels, key=lambda reading: -figures.mean(labels[reading], "score"))
    tied = [r for r in ranked if figures.gap(labels[ranked[0]], labels[r], "score").low <= 0]
    return next((reading for reading in tied if "coefficient" not in reading), ranked[0])


def _gap(figures: Figures, setting: str, other: str, measure: str) -> str:
    """Returns a paired difference with its interval, in bold if that excludes zero."""
    gap = figures.gap(setting, other, measure)
    parts = (f"{100 * part:+.1f}" if measure == "score" else f"{part:+.3f}" for part in gap)
    text = "{} ({} to {})".format(*parts).replace("-", "\u2212")
    return f"**{text}**" if gap.low > 0 or gap.high < 0 else text


def _over(figures: Figures, policy: str, base: str) -> list[str]:
    return [_gap(figures, _label(policy), _label(base), measure) for measure in ("score", "kl")]


def _fingerprint(figures: Figures) -> str:
    rows = [["The paper's Table 2", "+1.2", "", "+0.1", ""]]
    for name, reading in READINGS.items():
        signals = (graphkv("snapkv", reading, signal) for signal in ("decay", "enhance"))
        rows.append([name, *(cell for p in signals for cell in _over(figures, p, "snapkv"))])
    evicting = graphkv("snapkv", "combine=product", "evict")
    rows.append(["Evicting the neighbours", *_over(figures, evicting, "snapkv"), "", ""])
    return table(["Reading", "Decay: score", "KL", "Enhancement: score", "KL"], rows)


def _readings(longbench: Figures, needles: Figures) -> str:
    rows = [
        [name, *_over(longbench, policy, "snapkv"), *_over(needles, policy, "snapkv")]
        for name, policy in ((name, graphkv("snapkv", r)) for name, r in READINGS.items())
    ]
    return table(["Reading", "LongBench: score", "KL", "Needles: score", "KL"], rows)


def _over_each_base(figures: Figures, task: str, bases: Mapping[str, tuple[str, str, str]]) -> str:
    rows = [["The full cache", f"{100 * figures.mean('full', 'score'):.1f}", *[""] * 5]]
    for name, (base, signal, papers) in bases.items():
        rows.append([name, f"{100 * figures.mean(_label(base), 'score'):.1f}", papers])
        for count in NEIGHBOURS:
            policy = graphkv(base, CHOSEN, signal, count)
            rows[-1] += _over(figures, policy, base) if _label(policy) in figures else ["", ""]
    header = [task, "Base's score", "The paper adds", "Adaptive: score", "KL", "Eight: score", "KL"]
    return table(header, rows)


def _partrep(figures: Figures, order: str) -> str:
    def costs(setting: str) -> list[str]:
        means = ((setting, measure) for measure in ("kept_tokens", "prefill_flops"))
        return [f"{figures.mean(s, m) / figures.mean('repeat:full', m):.2f}" for s, m in means]

    accuracy, logprob = (figures.mean("full", measure) for measure in ("score", "logprob"))
    absolute = [f"{100 * accuracy:.1f}", f"{logprob:.3f}".replace("-", "\u2212")]
    rows = [["`none`", "64.1", *absolute, *costs("full")]]
    for name, (setting, other, papers) in _PARTREP_ROWS.items():
        gaps = [_gap(figures, setting, other, measure) for measure in ("score", "logprob")]
        rows.append([name, papers, *gaps, *(costs(setting) if other == "full" else ["", ""])])
    return table([order, "The paper", "Accuracy", "Log-probability", "Cache", "FLOPs"], rows)


def tables(finished: Mapping[str, Figures]) -> Iterator[str]:
    """Yields each table whose experiments are among the `finished`."""
    longbench, needles = finished.get("graphkv-longbench"), finished.get("graphkv-needles")
    if figures := finished.get("graphkv-choice"):
        yield _fingerprint(figures)
    if longbench and needles:
        yield _readings(longbench, needles)
    if longbench:
        yield _over_each_base(longbench, "LongBench", _LONGBENCH_ROWS)
    if needles:
        yield _over_each_base(needles, "Needles", _NEEDLE_ROWS)
    for first in ("question", "options"):
        if figures := finished.get(f"partrep-{first}-first"):
            yield _partrep(figures, f"{first.capitalize()} first")
