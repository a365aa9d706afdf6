"""Reading in chunks, at 8,000 and 80,000 tokens: its rounds and its tables."""

from collections.abc import Iterator

from benchmarks.plan import SMALL, Job
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table, verdict

SHORT, LONG, ROUNDS = 8000, 80_000, 3
Setting = tuple[str, int]
STOCK, KVPRESS = ("stock-uncompiled", SHORT), ("kvpress-uncompiled", SHORT)
WHOLE, CHUNKED = ("auto-whole", SHORT), ("auto-chunked", SHORT)
FINE = ("auto-finely-chunked", SHORT)
NEAR, FAR = ("auto-renumbered", SHORT), ("auto-renumbered", LONG)
TITLES = {
    STOCK: "stock, full cache",
    KVPRESS: "kvpress SnapKV",
    WHOLE: "`auto`",
    CHUNKED: "`auto`, `chunk=768`",
    FINE: "`auto`, `chunk=512`",
    NEAR: "`auto`, `renumber`",
    FAR: "`auto`, `renumber`, 80,000 tokens",
}
RATIOS = [
    ("Peak memory, `chunk=768`, against kvpress", "peak_mib", CHUNKED, KVPRESS, ("≤", 0.25)),
    ("First token, `chunk=768`, against stock", "ttft_s", CHUNKED, STOCK, ("≤", 0.65)),
    ("Peak memory, 80,000 against 8,000 tokens", "peak_mib", FAR, NEAR, ("≤", 1.1)),
    ("First token, 80,000 against 8,000 tokens", "ttft_s", FAR, NEAR, ("≤", 11)),
    ("Peak memory, `chunk=512`, against kvpress", "peak_mib", FINE, KVPRESS, None),
    ("First token, `chunk=512`, against stock", "ttft_s", FINE, STOCK, None),
    ("Peak memory, in one piece, against kvpress", "peak_mib", WHOLE, KVPRESS, None),
    ("First token, in one piece, against stock", "ttft_s", WHOLE, STOCK, None),
    ("Decode, `chunk=768`, against stock", "tokens_per_s", CHUNKED, STOCK, None),
    ("Decode, `chunk=768`, against kvpress", "tokens_per_s", CHUNKED, KVPRESS, None),
]


def rounds() -> Iterator[list[Job]]:
    for number in range(ROUNDS):
        settings = list(TITLES)[:: -1 if number % 2 else 1]
        yield [Job(name, SMALL, "cpu", "float32", n, 1, number, None) for name, n in settings]


def report(records: Records) -> str:
    def series(setting: Setting, figure: str) -> Series:
        return {
            record["job"]["round"]: record["figures"][figure]
            for record in records
            if (record["job"]["contender"], record["job"]["tokens"]) == setting
            if figure in record["figures"]
        }

    ratios = []
    for label, figure, above, below, target in RATIOS:
        bottoms = series(below, figure)
        each = {n: top / bottoms[n] for n, top in series(above, figure).items()}
        ratios.append([label, verdict(each, target), spread(each, 2)])
    columns = {"ttft_s": 1, "tokens_per_s": 1, "peak_mib": 0, "planned_share": 2}
    rows = []
    for setting, title in TITLES.items():
        figures = (spread(series(setting, name), digits) for name, digits in columns.items())
        rows.append([title, *figures])
    header = ["First token, s", "Tokens/s", "Peak above the weights, MiB", "`plan`"]
    return "\n\n".join(
        [table(["Ratio", "Target", "Measured"], ratios), table(["Setting", *header], rows)]
    )
