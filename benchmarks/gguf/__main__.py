"""Measures the llama.cpp engine. It resumes, and prints a table of all that it has."""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import records
from benchmarks.gguf import commands, speed
from benchmarks.gguf.files import LARGE, SMALL, gguf_of
from benchmarks.gguf.speed import Figures
from benchmarks.tables import spread, table

ROUNDS = 3
# Each part's model, and the function that measures each of its rounds.
PARTS: dict[str, tuple[str, list[Callable[[], Figures]]]] = {
    # A prefill is a fifth faster if malloc happens to align llama.cpp's scratch buffer.
    "small": (SMALL, [speed.small] * 7),
    "server": (SMALL, [speed.server] * ROUNDS),
    "large-8k": (LARGE, [partial(speed.large, 8192)] * ROUNDS),
    "large-32k": (LARGE, [partial(speed.large, 32_768)] * ROUNDS),
    "release": (
        LARGE,
        [partial(commands.against_the_release, is_reversed=n % 2 == 1) for n in range(ROUNDS)],
    ),
    "memory": (LARGE, [commands.peak_in_chunks]),
}


def _best(figures: Figures, prefix: str) -> float:
    return max(v for name, v in figures.items() if name.startswith(prefix) and "ttft" not in name)


def _first_token(name: str, *rivals: str) -> Callable[[Figures], float]:
    return lambda f: f[f"{name}_ttft_s"] / min(f[f"{rival}_ttft_s"] for rival in rivals)


def _against_release(
    field: str, best: Callable[[float, float], float]
) -> Callable[[Figures], float]:
    return lambda f: f[f"ours_{field}"] / best(f[f"released_{field}"], f[f"compiled_{field}"])


RATIOS: list[tuple[str, str, Callable[[Figures], float]]] = [
    ("small", "135M, 8K: decode, against the full cache", lambda f: f["ours"] / _best(f, "full")),
    ("small", "The same, against a prompt of 512", lambda f: f["ours"] / _best(f, "limit")),
    ("small", "First token, whole", _first_token("whole", "full_on", "full_off")),
    ("small", "First token, in chunks", _first_token("chunks", "beside_chunks")),
    ("server", "8 clients, against a batch of 8", lambda f: f["ours"] / _best(f, "limit")),
    ("large-8k", "3B, 8K: decode, against the full cache", lambda f: f["ours"] / _best(f, "full")),
    ("large-32k", "3B, 32K: the same", lambda f: f["ours"] / _best(f, "full")),
    ("release", "3B: decode, against the release", _against_release("tokens_per_s", max)),
    ("release", "3B: peak memory, against the release", _against_release("peak_mib", min)),
    (
        "memory",
        "3B in chunks: peak, 20K against 2K",
        lambda f: f["long_peak_mib"] / f["short_peak_mib"],
    ),
]


def report(measured: records.Records) -> str:
    rows = [
        [title, spread({r["round"]: ratio(r["figures"]) for r in measured if r["part"] == part}, 2)]
        for part, title, ratio in RATIOS
    ]
    return table(["Measure", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run llama-cpp bench", description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--output", type=Path, default=records.ROOT / "build" / "llama-cpp.json")
    options = parser.parse_args()
    # Each round has a fresh process. Otherwise one round's models would crowd the next, and a
    # command would report the peak memory of the process that started it.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for part in options.only:
            model, rounds = PARTS[part]
            for number, measure in enumerate(rounds):
                measured = records.load(options.output)
                if any((r["part"], r["round"]) == (part, number) for r in measured):
                    continue
                gguf_of(model)  # A conversion in the round's process would raise its peak.
                record = {"part": part, "round": number, "figures": fresh.submit(measure).result()}
                records.save(options.output, [*records.load(options.output), record])
    print(report(records.load(options.output)))


if __name__ == "__main__":
    main()
