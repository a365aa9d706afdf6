"""Runs a suite in interleaved rounds, one process at a time, and prints its tables."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import long
from benchmarks.plan import SUITES, Job, Suite
from benchmarks.records import ROOT, load, save
from benchmarks.report import report


def rounds_of(suite: Suite) -> Iterator[list[Job]]:
    def jobs(names: tuple[str, ...], tokens: int, batch: int, number: int) -> list[Job]:
        common = suite.model, suite.device, suite.dtype
        return [Job(name, *common, tokens, batch, number, suite.memory_cap_gb) for name in names]

    for number in range(min(3, suite.cases[0].rounds)):
        yield jobs(("warm-up-cold", "warm-up-cached"), 1000, 1, number)
    for case in suite.cases:
        for number in range(case.rounds):
            # Every other round runs backwards, so that a drifting machine favours nobody.
            names = case.contenders[:: -1 if number % 2 else 1]
            yield jobs(names, case.tokens, case.batch, number)


def run_job(job: Job, kvpress_python: str, scratch: str) -> dict[str, Any]:
    environment = dict(os.environ)
    if job.contender.startswith("warm-up"):
        # The compiler keeps its headers in the temporary folder, whatever its cache folder is.
        environment |= {"TMPDIR": scratch, "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/cache"}
    python = kvpress_python if job.contender.startswith("kvpress") else sys.executable
    command = [python, "-m", "benchmarks.worker", json.dumps(dataclasses.asdict(job))]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{job.contender} failed. Run again to go on from here.")
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="cpu", choices=[*SUITES, "long"])
    parser.add_argument("--kvpress-python", help="a Python that has kvpress installed")
    parser.add_argument("--output", type=Path, help="the records; an earlier run there is resumed")
    parser.add_argument("--report", action="store_true", help="print the tables, measure nothing")
    options = parser.parse_args()
    if not (options.report or options.kvpress_python):
        parser.error("give --kvpress-python, or --report")
    suite, path = (
        SUITES.get(options.suite),
        options.output or ROOT / "build" / f"{options.suite}.json",
    )
    records = load(path)

    for jobs in [] if options.report else rounds_of(suite) if suite else long.rounds():
        finished = [Job(**record["job"]) for record in records]
        if all(job in finished for job in jobs):
            continue
        # A round is kept whole or not at all, so that its ratios are always side by side.
        with tempfile.TemporaryDirectory() as scratch:
            for job in jobs:
                where = f"{job.batch} x {job.tokens} tokens, round {job.round + 1}"
                print(f"{where}: {job.contender}", file=sys.stderr)
                figures = run_job(job, options.kvpress_python, scratch)
                records.append({"job": dataclasses.asdict(job), "figures": figures})
        save(path, records)
    print(report(suite, records) if suite else long.report(records))


if __name__ == "__main__":
    main()
