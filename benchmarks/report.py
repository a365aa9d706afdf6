"""Records to Markdown tables. A ratio is taken within each round, and then the median."""

from benchmarks.plan import BASELINE
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table

TITLES = {
    "stock": "stock, full cache",
    "kvpress": "kvpress SnapKV",
    "uncut": "no budget",
    "auto": "`auto`",
    "auto-compiled": "`auto`, compiled",
    "auto-chunked": "`auto`, `chunk=768`",
    "auto-renumbered": "`auto`, `renumber`",
    "h2o": "`h2o`",
    "trail": "`trail`",
    "trail-chunked": "`trail`, `chunk=768`",
    f"{BASELINE}auto": "the baseline's `auto`",
    f"{BASELINE}auto-chunked": "the baseline's `auto`, `chunk=768`",
}
DECODE, LONG, FIRST, PEAK = "tokens_per_s", "long_tokens_per_s", "ttft_s", "peak_mib"
FIGURES = {
    DECODE: "Decode speed",
    LONG: "Decode speed over 256 steps",
    "compiled_long_tokens_per_s": "compiled",
    FIRST: "Time to first token",
    PEAK: "Peak memory",
    "compiled_tokens_per_s": "compiled",
    "limit_tokens_per_s": "the limit",
}
# The figure, whose it is, and whose it is divided by.
RATIOS = [
    *((figure, "uncut", "stock") for figure in (DECODE, FIRST, PEAK)),
    (DECODE, "auto", "stock"),
    (DECODE, "auto", "kvpress"),
    (DECODE, "trail", "kvpress"),
    (DECODE, "auto-compiled", "kvpress"),
    (DECODE, "auto-compiled", "kvpress", "compiled_tokens_per_s"),
    (LONG, "auto", "stock"),
    (LONG, "auto", "kvpress"),
    (LONG, "auto-compiled", "kvpress", "compiled_long_tokens_per_s"),
    (DECODE, "auto-compiled", "auto-compiled", "limit_tokens_per_s"),
    *((FIRST, name, "stock") for name in ("auto", "auto-chunked", "h2o")),
    *((PEAK, name, "kvpress") for name in ("auto", "auto-chunked")),
    *(
        (figure, name, BASELINE + name)
        for figure in (DECODE, LONG, FIRST, PEAK)
        for name in ("auto", "auto-chunked")
    ),
    *(
        (figure, f"auto{mode}", f"trail{mode}")
        for figure in (DECODE, LONG, FIRST, PEAK)
        for mode in ("", "-chunked")
    ),
]


def report(records: Records) -> str:
    def series(contender: str, figure: str, tokens: int | None = None) -> Series:
        return {
            job["round"]: figures[figure]
            for job, figures in ((record["job"], record["figures"]) for record in records)
            if job["contender"] == contender and figure in figures
            if tokens in (None, job["tokens"])
        }

    ratios = []
    for figure, above, below, *other in RATIOS:
        tops, bottoms = series(above, figure), series(below, other[0] if other else figure)
        names = [TITLES[below]] * (above != below) + [FIGURES[name] for name in other]
        if each := {number: tops[number] / bottoms[number] for number in tops.keys() & bottoms}:
            ratios.append([FIGURES[figure], TITLES[above], ", ".join(names), spread(each, 2)])
    cases = dict.fromkeys((r["job"]["contender"], r["job"]["tokens"]) for r in records)
    columns = {FIRST: 1, DECODE: 1, PEAK: 0}
    rows = [
        [TITLES[name], f"{tokens:,}"]
        + [spread(series(name, figure, tokens), digits) for figure, digits in columns.items()]
        for name, tokens in cases
    ]
    header = ["Setting", "Tokens", "First token, s", "Tokens/s", "Peak above the weights, MiB"]
    parts = [table(["Measure", "Of", "Against", "Ratio"], ratios)] * bool(ratios)
    return "\n\n".join([*parts, table(header, rows)])
