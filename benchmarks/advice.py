"""How often `kvsift tune`'s advice holds: a run's examples, split at random into two halves."""

import argparse
import random
from collections import Counter
from pathlib import Path

from benchmarks.tables import table
from kvsift.evaluate.folder import Record, RunFolder
from kvsift.report.advice import Advice, Rung
from kvsift.report.summary import Summary

TRIALS, RATE = 200, 0.9


def report(run: Path) -> str:
    summary, draws, counts = Summary(RunFolder(run), "full", 0), random.Random(0), Counter[str]()
    records = [record for own in summary.records.values() for record in own]
    budgets = {n: own["budget"] for n, own in summary.manifest["settings"].items() if own["budget"]}

    def rungs(among: list[Record]) -> list[Rung]:
        return [own for label, budget in budgets.items() if (own := Rung.of(among, label, budget))]

    for _ in range(TRIALS):
        draws.shuffle(records)
        half = len(records) // 2
        if (advised := Advice.of(rungs(records[:half]), RATE).safe) is None:
            counts["No budget advised"] += 1
            continue
        holding = [int(own.budget) for own in rungs(records[half:]) if own.rate >= RATE]
        holds = int(advised.budget) in holding
        counts["It holds on the other half"] += holds
        counts["And is within twice the smallest that does"] += holds and int(
            advised.budget
        ) <= 2 * min(holding)
        counts["It does not hold"] += not holds
    return table([f"Of {TRIALS} splits", "Count"], [[n, str(own)] for n, own in counts.items()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder that kvsift tune wrote")
    print(report(parser.parse_args().run))
