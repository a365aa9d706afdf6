"""What the benchmarks have in common that need only one process and the small model."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.plan import SMALL
from benchmarks.records import ROOT, Records, load, save

QUESTION = "What is this text about?"


def prose(tokenizer: Any, tokens: int) -> str:
    """From Python's own manual, since what is picked and kept depends on what the text says."""
    first = ("objects", "execmodel", "naming", "types")
    pages = (topics[name] for name in dict.fromkeys([*first, *topics]))
    text = " ".join(" ".join(pages).split())
    return tokenizer.decode(tokenizer.encode(text, verbose=False)[:tokens])


def timed_rounds(
    calls: Mapping[str, Callable[[], object]], rounds: int
) -> Iterator[tuple[str, int, float]]:
    """Each call's name, its round and its seconds. The order is reversed every round."""
    for number in range(rounds):
        print(f"Round {number + 1} of {rounds}", file=sys.stderr)
        for name in list(calls)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            calls[name]()
            yield name, number, time.perf_counter() - start


def main(
    name: str, measure: Callable[[Any, Any], Records], report: Callable[[Records], str]
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / f"{name}.json")
    parser.add_argument("--report", action="store_true", help="print the tables, measure nothing")
    options = parser.parse_args()
    if not options.report:
        model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
        save(options.output, measure(model, AutoTokenizer.from_pretrained(SMALL)))
    print(report(load(options.output)))
