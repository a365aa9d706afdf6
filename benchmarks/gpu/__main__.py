"""Runs each part under a time limit, and prints one table. A second run does what is missing."""

import argparse
import gc
import signal
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.parts import PARTS
from benchmarks.records import ROOT, Records, load, save
from benchmarks.tables import table

_SECONDS_A_PART = 120


class _TimeUp(BaseException):
    """Not an Exception, which the engine would take for one request's failure."""


def _time_up(*_: object) -> NoReturn:
    raise _TimeUp


def measure(bench: Bench, part: str, seconds: float) -> dict[str, Any]:
    gc.collect()
    torch.cuda.empty_cache()
    handler = signal.signal(signal.SIGALRM, _time_up)
    with warnings.catch_warnings(record=True) as caught:  # A fallback must show beside its figure.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            figures: dict[str, Any] = {**PARTS[part](bench)}
        except (Exception, _TimeUp) as error:
            traceback.print_exc()
            figures = {"failure": type(error).__name__}
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
    ours = sorted({str(own.message) for own in caught if "which is slower" in str(own.message)})
    return figures | ({"warnings": ours} if ours else {})


def report(records: Records) -> str:
    def shown(value: object) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    rows = []
    for record in records:
        figures = dict(record["figures"])
        ratio = shown(figures.pop("ratio", ""))
        rows.append(
            [record["part"], ratio, ", ".join(f"{n} {shown(v)}" for n, v in figures.items())]
        )
    return table(["Measure", "Ratio", "Figures"], rows)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu.json")
    parser.add_argument("--seconds", type=float, default=360, help="for all the parts together")
    parser.add_argument("--only", default="", help="the parts whose names hold this text")
    options = parser.parse_args()
    deadline, bench = time.monotonic() + options.seconds, Bench("cuda")
    records = [record for record in load(options.output) if "failure" not in record["figures"]]
    setup = {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}
    setup["longest_head"] = f"{bench.longest_head:.1f} budgets"
    for part in PARTS:
        left = min(_SECONDS_A_PART, deadline - time.monotonic())
        if options.only in part and left > 0 and all(own["part"] != part for own in records):
            records.append({"part": part, "figures": measure(bench, part, left)} | setup)
            save(options.output, records)
    print(f"{setup}\n\n{report(records)}")


if __name__ == "__main__":
    main()
