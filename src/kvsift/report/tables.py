"""Formats a run's figures as tables and findings, for both the terminal and the page."""

from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

from kvsift.evaluate.folder import OUT_OF_MEMORY, graphkv_reading
from kvsift.eviction.spelling import GRAPHKV_READING
from kvsift.io.sizes import size
from kvsift.report.intervals import Estimate
from kvsift.report.summary import Line, Summary, answered

_LEAST_SHOWN = 0.0005  # The tables round a smaller difference in score or KL to zero.
# What a difference means if its interval is above zero, if it is below, and if it holds zero.
_BY_SCORE = "Better than", "Worse than", "Too close to tell from"
_BY_KL = (
    "By KL, further from the full cache than",
    "By KL, nearer to the full cache than",
    "By KL, too close to tell from",
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _points(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return ""
    value, low, high = (f"{100 * part:{sign}.1f}" for part in estimate)
    return f"{value} ({low} to {high})"


def _nats(gap: Estimate | None) -> str:
    return "{:+.3f} ({:+.3f} to {:+.3f})".format(*gap) if gap else ""


def _cells(line: Line, summary: Summary) -> dict[str, str]:
    baseline, gate_flops = summary.name(summary.baseline), line.costs.get("gate_flops")
    kl, costs, gflops = line.kl, line.costs, line.costs.get("prefill_flops", 0) / 1e9
    return {
        "Setting": summary.name(line.setting),
        "n": f"{line.examples}" + (f", {line.failures} failed" if line.failures else ""),
        "Cut short": f"{line.cut_short}" if line.cut_short else "",
        "Score": _points(line.score),
        f"Against {baseline}": _points(line.difference, "+"),
        "Log-prob": f"{line.logprob.value:.3f}" if line.logprob else "",
        f"Log-prob against {baseline}": _nats(line.logprob_difference),
        "KL": f"{kl.value:.3f} ±{kl.high - kl.value:.3f}" if kl else "",
        f"KL against {baseline}": _nats(line.kl_difference),
        "Top-1": f"{100 * line.top1.value:.1f}" if line.top1 else "",
        "Tokens": f"{costs['kept_tokens']:,.0f}" if costs else "",
        "Bytes": size(round(costs["cache_bytes"])) if costs else "",
        "GFLOPs": f"{gflops:,.{0 if gflops > 100 else 2}f}" if costs else "",
        "Gate's MFLOPs": f"{gate_flops / 1e6:,.1f}" if gate_flops else "",
    }


def _table(title: str, rows: list[dict[str, str]]) -> Table:
    """Returns a table of the columns that are not empty."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows])


def score_tables(summary: Summary) -> list[Table]:
    return [
        _table(task, [_cells(line, summary) for line in lines])
        for task, lines in summary.tables.items()
    ]


def refinement_table(summary: Summary) -> Table | None:
    rows = [
        {
            "Setting": line.setting,
            "Base": summary.bases[line.setting],
            "Score against the base": _points(line.base_difference, "+"),
            "KL against the base": _nats(line.base_kl_difference),
        }
        for line in summary.overall
        if line.setting in summary.bases
    ]
    return _table("Each refinement against its own base", rows) if rows else None


def timing_table(summary: Summary) -> Table | None:
    if (timings := summary.timings) is None:
        return None

    def spread(values: list[float], digits: int) -> str:
        middle, low, high = (f"{pick(values):.{digits}f}" for pick in (median, min, max))
        return middle if len(values) == 1 else f"{middle} ({low} to {high})"

    def cells(timing: dict[str, Any]) -> list[str]:
        if "failure" in timing:
            return [timing["failure"], "", ""]
        return [
            spread(timing["ttft_s"], 2),
            spread(timing["tokens_per_s"], 1),
            size(timing["peak_bytes"]),
        ]

    return Table(
        f"Each alone and uncompiled, on example {timings['example'] + 1} of {timings['task']}, "
        f"making {timings['new_tokens']} tokens; rounds: {timings['rounds']}",
        ["Setting", "First token, s", "Tokens/s", "Peak above the weights"],
        [[summary.name(label), *cells(timing)] for label, timing in timings["settings"].items()],
    )


def conditions(summary: Summary) -> str:
    model, run = summary.manifest["model"], summary.manifest["conditions"]
    when = "with the question in view" if run["question"] == "in-view" else "before the question"
    decoding = "greedy" if run["num_beams"] == 1 else f"{run['num_beams']} beams"
    extras = [model["dtype"], model["quantize"], model["adapter"], (model["revision"] or "")[:12]]
    reading = graphkv_reading(summary.manifest)
    earlier = f" In this run, graphkv means graphkv({reading})." * (reading != GRAPHKV_READING)
    return (
        f"{model['name']} ({', '.join(filter(None, extras))}). The cache is cut {when}. "
        f"Decoding: {decoding}. Seed: {run['seed']}. Intervals are 95%.{earlier}"
    )


def findings(summary: Summary) -> list[str]:
    planned = sum(map(len, summary.manifest["tasks"].values()))
    behind = (line for line in summary.overall if line.examples + line.failures < planned)
    short = [summary.name(line.setting) for line in behind]
    unfinished = [f"Not yet run on all {planned:,} examples: {', '.join(short)}."] if short else []
    return [
        *_verdicts(summary, "difference", _BY_SCORE, summary.name(summary.baseline)),
        *_verdicts(summary, "base_difference", _BY_SCORE, "its base"),
        *_verdicts(summary, "base_kl_difference", _BY_KL, "its base"),
        *_advice(summary),
        *_weak_evidence(summary),
        *_uncut(summary),
        *unfinished,
        *_failures(summary),
    ]


def _verdicts(
    summary: Summary, difference: str, wording: tuple[str, str, str], reference: str
) -> list[str]:
    groups, (above, below, unsure) = defaultdict(list), wording
    for line in summary.overall:
        if gap := getattr(line, difference):
            is_clear = (gap.low > 0 or gap.high < 0) and abs(gap.value) >= _LEAST_SHOWN
            verdict = unsure if not is_clear else above if gap.value > 0 else below
            groups[verdict].append(summary.name(line.setting))
    return [
        f"{verdict} {reference}: {', '.join(settings)}."
        for verdict, settings in sorted(groups.items())
    ]


def _weak_evidence(summary: Summary) -> list[str]:
    notes, lines = [], summary.overall
    if cut_short := sum(line.cut_short for line in lines):
        notes.append(
            f"Answers cut short by the limit on their length: {cut_short:,} of "
            f"{sum(line.examples for line in lines):,}. They are scored as they stand, and support "
            "no advice. For whole answers, raise --max-new-tokens, with another --output."
        )
    if summary.in_format_1:
        notes.append(
            f"Examples recorded by an earlier release: {summary.in_format_1:,}. It did not count "
            "answers cut short, and its contains and exact ignored signs and symbols."
        )
    digests = summary.manifest["tasks"].values()
    if repeats := sum(len(task) - len(set(task)) for task in digests):
        notes.append(
            f"Examples that repeat an earlier one: {repeats:,}. The intervals take them for new "
            "evidence, and so are too narrow."
        )
    return notes


def _uncut(summary: Summary) -> list[str]:
    records, notes = summary.all_records, []
    for label, setting in summary.manifest["settings"].items():
        if setting["budget"] is None or "repeat:" in label:
            continue
        pairs = [(cut, row["outcomes"].get("full", {})) for row, cut in answered(records, label)]
        if whole := sum(cut["kept_tokens"] == full.get("kept_tokens") for cut, full in pairs):
            notes.append(
                f"{label} evicted nothing from {whole} of {len(pairs)} prompts, which fit it."
            )
    return notes


def _failures(summary: Summary) -> list[str]:
    reasons = defaultdict(list)
    for record in summary.all_records:
        for setting, outcome in record["outcomes"].items():
            if reason := outcome.get("failure"):
                reasons[setting, reason == OUT_OF_MEMORY].append(reason)
    return [
        f"{setting}: {len(why)} {OUT_OF_MEMORY if is_oom else 'refused'}, and not in its figures."
        + ("" if is_oom else f" The first: {why[0]}")
        for (setting, is_oom), why in reasons.items()
    ]


def _advice(summary: Summary) -> list[str]:
    full, *others = summary.overall
    full_bytes = full.costs.get("cache_bytes", 0)
    if not any(line.costs and line.costs["cache_bytes"] < full_bytes for line in others):
        return []
    if full.score is None:
        return ["With no labels there is no score. A lower KL is nearer to the full cache."]
    if full.score.value == 0:
        return ["The full cache scores 0, so scores cannot show what eviction loses. Compare KL."]
    within = f"within {summary.tolerance:g} points of the full cache"
    likely, sure = (summary.smallest_within_tolerance(surely) for surely in (False, True))
    if likely is None:
        shown = "shown by whole answers to be " * any(line.cut_short for line in summary.overall)
        return [f"No smaller setting is {shown}{within}."]
    share = likely.costs["cache_bytes"] / full_bytes
    advice = f"The smallest setting {within} is {likely.setting}, with {share:.1%} of its bytes"
    if sure == likely:
        return [f"{advice}. Its whole interval is within that too."]
    fallback = (
        f"{sure.setting} is the smallest whose interval does not" if sure else "use more samples"
    )
    return [f"{advice}. Its interval allows a greater loss; {fallback}."]
