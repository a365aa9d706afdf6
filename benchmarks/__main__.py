"""Runs a suite in interleaved rounds, one process at a time, and prints its tables."""

import argparse
import dataclasses
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import baseline
from benchmarks.plan import BASELINE, SUITES, Job, Suite
from benchmarks.records import ROOT, load, save
from benchmarks.report import report


def rounds_of(suite: Suite, with_baseline: bool) -> Iterator[list[Job]]:
    cases = [own for own in suite.cases if with_baseline or not own.contender.startswith(BASELINE)]
    for number in range(suite.rounds):
        # Every other round runs backwards, so that a drifting machine favours nobody.
        yield [Job(*case, number) for case in cases[:: -1 if number % 2 else 1]]


def run_job(job: Job, kvpress_python: str, revision: str | None) -> dict[str, Any]:
    python = kvpress_python if job.contender == "kvpress" else sys.executable
    command = [python, "-m", "benchmarks.worker", json.dumps(dataclasses.asdict(job))]
    with baseline.environment_of(revision if job.contender.startswith(BASELINE) else None) as env:
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{job.contender} failed. Run again to go on from here.")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="cpu", choices=SUITES)
    parser.add_argument("--kvpress-python", help="a Python that has kvpress installed")
    parser.add_argument("--baseline", help=baseline.HELP)
    parser.add_argument("--output", type=Path, help="the records; an earlier run there is resumed")
    parser.add_argument("--report", action="store_true", help="print the tables, measure nothing")
    options = parser.parse_args()
    needs_kvpress = any(case.contender == "kvpress" for case in SUITES[options.suite].cases)
    if needs_kvpress and not (options.report or options.kvpress_python):
        parser.error("give --kvpress-python, or --report")
    path = options.output or ROOT / "build" / f"{options.suite}.json"
    records = load(path)

    for jobs in [] if options.report else rounds_of(SUITES[options.suite], bool(options.baseline)):
        if any(record["job"]["round"] == jobs[0].round for record in records):
            continue
        for job in jobs:
            print(f"Round {job.round + 1}, {job.tokens} tokens: {job.contender}", file=sys.stderr)
            figures = run_job(job, options.kvpress_python, options.baseline)
            records.append({"job": dataclasses.asdict(job), "figures": figures})
        save(path, records)  # A round is kept whole, so that its ratios are side by side.
    print(report(records))


if __name__ == "__main__":
    main()
