"""Runs the papers' experiments that are not yet recorded, and prints the tables of all."""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.papers.experiments import EXPERIMENTS
from benchmarks.papers.figures import RESULTS, Figures, gather
from benchmarks.papers.report import tables


def measure(name: str, data: Path, run: Path) -> None:
    """Runs or resumes an experiment, with `kvsift eval`."""
    model, tasks, options, _ = EXPERIMENTS[name]
    command = [sys.executable, "-m", "kvsift", "eval", *tasks, *options, f"--data={data}"]
    command += [f"--model=HuggingFaceTB/{model}", "--dtype=bfloat16", f"--output={run}"]
    subprocess.run(command, stdout=sys.stderr, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("--data", type=Path, help="as for eval. Without it, nothing is measured")
    parser.add_argument("--runs", type=Path, default=Path("build/papers"), help="for eval's runs")
    parser.add_argument(
        "--results",
        type=Path,
        default=RESULTS,
        help="to measure again, name a new folder here and for --runs",
    )
    options, finished = parser.parse_args(), {}
    for name, experiment in EXPERIMENTS.items():
        run, path = options.runs / name, options.results / f"{name}.csv"
        if options.data and Figures(path).examples < experiment.examples:
            measure(name, options.data, run)
            gather(run, path)
        if (figures := Figures(path)).examples < experiment.examples:
            print(
                f"{name} has {figures.examples} of {experiment.examples} examples.", file=sys.stderr
            )
        else:
            finished[name] = figures
    print("\n\n".join(tables(finished)))


if __name__ == "__main__":
    main()
