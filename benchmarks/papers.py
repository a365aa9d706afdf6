"""Runs the two papers' central experiments on the largest models that two cores can take.

The experiments' sizes, and the rule that chooses GraphKV's default, are fixed here. Each
example's figures are kept without its text, so they can be published where the data cannot.
"""

import argparse
import csv
import io
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kvsift.evaluate.folder import RunFolder
from kvsift.io.disk import require_folder, write_atomically
from kvsift.report.summary import Summary

RESULTS = Path(__file__).parent / "results" / "papers"
FIGURES = ("score", "kl", "logprob", "prompt_tokens", "kept_tokens", "prefill_flops", "gate_flops")

# The reading with the best mean score in `graphkv-choice` becomes the default. If a reading that
# the paper states is within the paired interval of that one, the best such reading is taken. KL
# does not decide, because a coefficient near 0 would win on it by doing nothing.
READINGS = {
    "Eq. 5's product": "combine=product",
    "Algorithm 2's overwriting": "combine=overwrite",
    "A coefficient of 0.3": "combine=product,coefficient=0.3",
    "A coefficient of 0.1": "combine=product,coefficient=0.1",
}
SIX_QA = ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique")
SIX_EXAMS = ("arc-challenge", "openbookqa", "mmlu", "medqa", "sciq", "mmlu-pro")
REPETITIONS = ("full", "partrep(selector=gate)", "partrep(selector=random)", "auto")


def graphkv(base: str, reading: str, signal: str = "decay", neighbours: str = "8") -> str:
    return f"graphkv({reading},signal={signal},neighbours={neighbours}):{base}"


class Experiment(NamedTuple):
    model: str
    tasks: list[str]
    options: list[str]
    examples: int


def _policies(*policies: str) -> list[str]:
    return ["--budget=128", *(f"--policy={policy}" for policy in dict.fromkeys(policies))]


def _exams(first: str) -> Experiment:
    options = ["--no-thinking", "--samples=34", *(f"--repeat={r}" for r in REPETITIONS)]
    return Experiment("SmolLM3-3B", [f"{t}(first={first})" for t in SIX_EXAMS], options, 204)


EXPERIMENTS = {
    "graphkv-choice": Experiment(
        "SmolLM2-360M-Instruct",
        [
            "ruler/qa_1(length=2048)",
            "ruler/qa_2(length=2048)",
            "needle(kind=sentence,length=2048,lengths=1,depths=10)",
        ],
        [
            "--samples=40",
            "--seed=1",
            *_policies(
                "snapkv",
                *(graphkv("snapkv", r, s) for r in READINGS.values() for s in ("decay", "enhance")),
                graphkv("snapkv", "combine=product", "evict"),
            ),
        ],
        120,
    ),
    "partrep-question-first": _exams("question"),
    "partrep-options-first": _exams("options"),
}


def measure(name: str, data: Path, runs: Path) -> None:
    """Runs or resumes an experiment, with `kvsift eval`."""
    model, tasks, options, _ = EXPERIMENTS[name]
    command = [sys.executable, "-m", "kvsift", "eval", *tasks, *options, f"--data={data}"]
    command += [f"--model=HuggingFaceTB/{model}", "--dtype=bfloat16", f"--output={runs / name}"]
    subprocess.run(command, stdout=sys.stderr, check=True)


def _rows_of(run: Path) -> Iterator[list[object]]:
    for record in Summary(RunFolder(run), "full", 0).all_records:
        for setting, outcome in record["outcomes"].items():
            if "failure" in outcome:
                sys.exit(f"In {run}, {setting} failed: {outcome['failure']}")
            figures = (round(outcome[n], 5) if n in outcome else None for n in FIGURES)
            yield [record["task"], record["example"] + 1, setting, *figures]


def gather(run: Path, results: Path) -> None:
    """Writes what a run has measured, finished or not."""
    text = io.StringIO()
    header = ["task", "example", "setting", *FIGURES]
    csv.writer(text, lineterminator="\n").writerows([header, *_rows_of(run)])
    require_folder(results.parent)
    write_atomically(results, text.getvalue().encode())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"from {', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--data", type=Path, help="as for eval. Without it, nothing is measured")
    parser.add_argument("--runs", type=Path, default=Path("build/papers"), help="for eval's runs")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    for name in (options.names or EXPERIMENTS) if options.data else ():
        try:
            measure(name, options.data, options.runs)
        finally:
            gather(options.runs / name, options.results / f"{name}.csv")


if __name__ == "__main__":
    main()
