"""Of the cases in a run of `shapes` that the full cache gets right, those that a setting does."""

import argparse
from pathlib import Path

from benchmarks.tables import table
from kvsift.evaluate.folder import RunFolder
from kvsift.report.summary import Summary


def report(run: Path) -> str:
    summary = Summary(RunFolder(run), "full", tolerance=0)
    settings = list(summary.manifest["settings"])
    counts = {}
    for task, records in summary.records.items():
        outcomes = [record["outcomes"] for record in records]
        right = [own for own in outcomes if own["full"].get("score") == 1]
        kept = (sum(own.get(name, {}).get("score") == 1 for own in right) for name in settings)
        counts[f"`{task.removeprefix('shapes/')}`"] = [len(outcomes), *kept]
    counts["All"] = [sum(column) for column in zip(*counts.values(), strict=True)]
    rows = [[shape, *map(str, own)] for shape, own in counts.items()]
    return table(["Shape", "Tries", *(f"`{name}`" for name in settings)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("run", type=Path, help="the folder that kvsift eval wrote")
    print(report(parser.parse_args().run))
