"""What PartRep costs, beside no repetition and full repetition, in interleaved rounds."""

from functools import partial
from typing import Any

import kvsift
from benchmarks import flops
from benchmarks.in_process import QUESTION, main, prose, timed_rounds
from benchmarks.tables import Series, spread, table

TOKENS = 2000
ROUNDS = 7
GATE = "partrep(selector=gate)"
METHODS = ("none", GATE, "partrep(selector=surprisal)", "full")
# What is measured, its figure, the method below the line, and the gate's target.
RATIOS = [
    ("Prefill FLOPs against full repetition", "flops", "full"),
    ("First token against no repetition", "ttft_s", "none"),
    ("Cached tokens against full repetition", "kept_tokens", "full"),
]


def measure(model: Any, tokenizer: Any, tokens: int, rounds: int) -> list[dict[str, Any]]:
    text = prose(tokenizer, tokens)
    readers = {name: kvsift.Reader(model, tokenizer, repeat=name) for name in METHODS}
    counts = {}
    for name, reader in readers.items():  # This also pays the costs of first use.
        with flops.counter() as counter:
            answer = reader.ask(text, QUESTION, max_new_tokens=1)
        counts[name] = {
            "flops": counter.get_total_flops(),
            "kept_tokens": answer.kept_tokens,
            "repeated_tokens": answer.repeated_tokens,
        }
    asks = {n: partial(r.ask, text, QUESTION, max_new_tokens=1) for n, r in readers.items()}
    return [
        {"method": name, "round": number, "ttft_s": seconds} | counts[name]
        for name, number, seconds in timed_rounds(asks, rounds)
    ]


def report(records: list[dict[str, Any]]) -> str:
    def series(method: str, figure: str) -> Series:
        return {record["round"]: record[figure] for record in records if record["method"] == method}

    ratios = []
    for label, figure, base in RATIOS:
        below = series(base, figure)
        found = [{n: v / below[n] for n, v in series(m, figure).items()} for m in METHODS[1:3]]
        cells = [spread(r, 2) if figure == "ttft_s" else f"{r[0]:.3f}" for r in found]
        ratios.append([label, *cells])
    costs = [
        [
            f"`{method}`",
            spread(series(method, "ttft_s"), 2),
            f"{series(method, 'flops')[0] / 1e9:.0f}",
            *(f"{series(method, figure)[0]:,}" for figure in ("repeated_tokens", "kept_tokens")),
        ]
        for method in METHODS
    ]
    return "\n\n".join(
        [
            table(["Ratio", "Gate", "Surprisal"], ratios),
            table(["Repetition", "First token, s", "GFLOPs", "Repeated", "Cached"], costs),
        ]
    )


if __name__ == "__main__":
    main("repeat", partial(measure, tokens=TOKENS, rounds=ROUNDS), report)
