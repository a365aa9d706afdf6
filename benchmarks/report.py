"""Records to Markdown tables. A ratio is taken within each round, and then the median."""

from benchmarks.plan import Case, Suite
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table, verdict

# What is measured, (contender, figure) above and below the line, and the target.
RATIOS = [
    (
        "Decode, uncompiled, against stock",
        ("kvsift", "tokens_per_s"),
        ("stock", "tokens_per_s"),
        ("≥", 2.0),
    ),
    (
        "Decode, uncompiled, against kvpress",
        ("kvsift", "tokens_per_s"),
        ("kvpress", "tokens_per_s"),
        ("≥", 1.0),
    ),
    (
        "Decode, compiled, against kvpress",
        ("kvsift-compiled", "tokens_per_s"),
        ("kvpress", "tokens_per_s"),
        ("≥", 1.6),
    ),
    (
        "Decode, compiled, against the limit",
        ("kvsift-compiled", "tokens_per_s"),
        ("kvsift-compiled", "limit_tokens_per_s"),
        ("≥", 0.6),
    ),
    (
        "Decode, compiled, against kvpress compiled",
        ("kvsift-compiled", "tokens_per_s"),
        ("kvpress", "compiled_tokens_per_s"),
        None,
    ),
    (
        "First token, `graphkv:snapkv` against stock",
        ("kvsift", "ttft_s"),
        ("stock", "ttft_s"),
        ("≤", 1.05),
    ),
    ("First token, `h2o` against stock", ("kvsift-h2o", "ttft_s"), ("stock", "ttft_s"), ("≤", 1.5)),
    ("Peak memory against kvpress", ("kvsift", "peak_mib"), ("kvpress", "peak_mib"), ("≤", 0.85)),
]
SETTINGS = [
    ("stock, full cache", "stock", ("ttft_s", "tokens_per_s", "peak_mib")),
    ("stock, compiled, static cache", "stock", ("", "compiled_tokens_per_s", "")),
    ("kvpress SnapKV", "kvpress", ("ttft_s", "tokens_per_s", "peak_mib")),
    ("kvpress SnapKV, compiled", "kvpress", ("", "compiled_tokens_per_s", "")),
    ("kvsift `graphkv:snapkv`", "kvsift", ("ttft_s", "tokens_per_s", "peak_mib")),
    (
        "kvsift `graphkv:snapkv`, compiled",
        "kvsift-compiled",
        ("ttft_s", "tokens_per_s", "peak_mib"),
    ),
    ("kvsift `h2o`", "kvsift-h2o", ("ttft_s", "tokens_per_s", "peak_mib")),
    ("the limit", "kvsift-compiled", ("", "limit_tokens_per_s", "")),
]


def _series(records: Records, contender: str, figure: str) -> Series:
    return {
        record["job"]["round"]: record["figures"][figure]
        for record in records
        if record["job"]["contender"] == contender and figure in record["figures"]
    }


def _of_case(records: Records, case: Case) -> Records:
    return [
        r for r in records if (r["job"]["tokens"], r["job"]["batch"]) == (case.tokens, case.batch)
    ]


def _name(case: Case) -> str:
    return f"{case.tokens:,} tokens, batch {case.batch}"


def _ratios(suite: Suite, records: Records) -> str:
    rows = []
    for label, above, below, target in RATIOS:
        ratios = []
        for case in suite.cases:
            tops, bottoms = (_series(_of_case(records, case), *side) for side in (above, below))
            ratios.append({n: tops[n] / bottoms[n] for n in tops.keys() & bottoms.keys()})
        rows.append([label, verdict(ratios[0], target), *(spread(r, 2) for r in ratios)])
    return table(["Ratio", "Target (first case)", *map(_name, suite.cases)], rows)


def _warm_up(records: Records) -> str:
    cold, cached = (_series(records, f"warm-up-{kind}", "warmup_s") for kind in ("cold", "cached"))
    again, prompts = (
        _series(records, "warm-up-cached", name) for name in ("recompiled", "prompts")
    )
    count = f"{sum(again.values())} of {sum(prompts.values())}"
    rows = [
        ["Cold, s", verdict(cold, ("≤", 30)), spread(cold, 1)],
        ["From the disk cache, s", "", spread(cached, 1)],
        ["Prompts of other lengths that compiled again", verdict(again, ("≤", 0)), count],
    ]
    return table(["Warm-up", "Target", "Measured"], rows)


def _case(case: Case, records: Records) -> str:
    rows = [
        [
            label,
            *(spread(_series(records, who, f), d) for f, d in zip(figures, (1, 1, 0), strict=True)),
        ]
        for label, who, figures in SETTINGS
        if who in case.contenders
    ]
    plain, compiled = (
        _series(records, who, "answer_checksum") for who in ("kvsift", "kvsift-compiled")
    )
    same = sum(plain[n] == compiled.get(n) for n in plain)
    notes = [f"Compiled and uncompiled gave the same tokens in {same} of {len(plain)} rounds."]
    notes += sorted(
        {
            f"{record['job']['contender']}, {kind.replace('_', ' ')}: {record['figures'][kind]}."
            for record in records
            for kind in ("failure", "compiled_failure")
            if kind in record["figures"]
        }
    )
    figures = table(["Setting", "First token, s", "Tokens/s", "Peak above the weights, MiB"], rows)
    return f"### {_name(case)}\n\n{figures}\n\n{' '.join(notes)}"


def report(suite: Suite, records: Records) -> str:
    cases = [_case(case, _of_case(records, case)) for case in suite.cases]
    return "\n\n".join([_ratios(suite, records), _warm_up(records), *cases])
