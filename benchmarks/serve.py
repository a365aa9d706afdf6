"""The server under eight clients, beside a full cache and `transformers serve`."""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from benchmarks import baseline
from benchmarks.clients import CLIENTS, Server, Stream, started
from benchmarks.in_process import prose
from benchmarks.plan import BUDGET, SMALL
from benchmarks.records import ROOT, Records, load, save
from benchmarks.tables import spread, table
from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.eviction.policy import KEEP_ALL
from kvsift.paged.memory_plan import Sizes

PROMPT, ANSWER = 7900, 256
SOAK_REQUESTS, SOAK_BATCH, SOAK_PROMPT, SOAK_ANSWER = 200, 20, 400, 8
_TEMPLATE_TOKENS = 48

Figures = dict[str, Any]


class Bench:
    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._tokenizer = AutoTokenizer.from_pretrained(SMALL)
        self._endless: dict[str, Any] = {"logit_bias": {str(self._tokenizer.eos_token_id): -100}}

    @cached_property
    def one_full_cache(self) -> int:
        sizes = Sizes.of(AutoConfig.from_pretrained(SMALL), torch.float32, torch.device("cpu"))
        assert sizes is not None
        return (PROMPT + ANSWER + 2 * BLOCK_SIZE) * sizes.schedule(KEEP_ALL).token_bytes

    def _texts(self, count: int, tokens: int) -> list[str]:
        """They begin differently, so that none is answered from another's cache."""
        text = prose(self._tokenizer, tokens - _TEMPLATE_TOKENS)
        return [f"Text {number}. {text}\n\nExplain this at length." for number in range(count)]

    def _ours(self, policy: str, capped: bool, *more: str) -> AbstractContextManager[Server]:
        options = f"--model={SMALL}", "--device=cpu", f"--policy={policy}", f"--budget={BUDGET}"
        cap = [f"--max-cache={self.one_full_cache}B"] * capped
        return started(SMALL, "kvsift", "serve", *options, *cap, *more, env=self._environment)

    def kvsift(self, policy: str, capped: bool = False, compile: bool = False) -> Figures:
        with self._ours(policy, capped, *["--compile"] * compile) as server:
            server.stream("Hello.", max_tokens=2)
            before = server.metrics()
            streams = server.streams(
                self._texts(CLIENTS, PROMPT), max_tokens=ANSWER, **self._endless
            )
            spent = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
        tokens = spent["kvsift_decoded_tokens_total"]
        return _as_clients_saw(streams) | {
            "decode_tokens_per_s": tokens / spent["kvsift_decode_seconds_total"],
            "rows_per_step": tokens / spent["kvsift_decode_steps_total"],
        }

    def transformers(self) -> Figures:
        command = "transformers.cli.transformers", "serve", SMALL, "--device=cpu", "--dtype=float32"
        lengths = json.dumps({"min_new_tokens": ANSWER, "max_new_tokens": ANSWER})
        with started(SMALL, *command) as server:
            server.stream("Hello.", max_tokens=2)
            texts = self._texts(CLIENTS, PROMPT)
            streams = server.streams(texts, max_tokens=ANSWER, generation_config=lengths)
        # It answers one request at a time, so each stream's span is all decoding.
        decoding = sum(stream.arrivals[-1] - stream.arrivals[0] for stream in streams)
        tokens = sum(stream.tokens - 1 for stream in streams)
        return _as_clients_saw(streams) | {"decode_tokens_per_s": tokens / decoding}

    def document(self) -> Figures:
        document = self._texts(1, PROMPT)[0].rpartition("\n\n")[0]
        questions = "What is an object?", "What is a block?", "What is a scope?"
        with self._ours("auto", capped=False) as server:

            def seconds(question: str, reuse: bool) -> float:
                own = server.stream(
                    f"{document}\n\n{question}", max_tokens=1, reuse="cut", reuse_documents=reuse
                )
                return own.arrivals[0] - own.sent

            first = seconds("What is this text about?", True)
            pairs = [(seconds(question, False), seconds(question, True)) for question in questions]
        return {"first_s": first, "pairs_s": pairs}

    def soak(self) -> Figures:
        texts, resident = self._texts(SOAK_REQUESTS, SOAK_PROMPT), []
        with self._ours("auto", capped=True) as server:
            for start in range(0, SOAK_REQUESTS, SOAK_BATCH):
                own = texts[start : start + SOAK_BATCH]
                server.streams(own, leaving=2, max_tokens=SOAK_ANSWER, **self._endless)
                resident.append(server.metrics()["process_resident_memory_bytes"] / 2**20)
        return {"resident_mib": resident}


def _as_clients_saw(streams: list[Stream]) -> Figures:
    wall = max(s.arrivals[-1] for s in streams) - min(s.sent for s in streams)
    tokens = sum(stream.tokens for stream in streams)
    return {
        "tokens": tokens,
        "tokens_per_s": tokens / wall,
        "ttft_s": median(stream.arrivals[0] - stream.sent for stream in streams),
        "longest_gap_s": max(b - a for stream in streams for a, b in pairwise(stream.arrivals)),
    }


BASELINE = "baseline"
RUNS: dict[str, Callable[[Bench], Figures]] = {
    BASELINE: partial(Bench.kvsift, policy="auto"),
    "compiled": partial(Bench.kvsift, policy="auto", compile=True),
    "uncompiled": partial(Bench.kvsift, policy="auto"),
    "full": partial(Bench.kvsift, policy="full"),
    "capped": partial(Bench.kvsift, policy="auto", capped=True),
    "full-capped": partial(Bench.kvsift, policy="full", capped=True),
    "transformers": Bench.transformers,
    "document": Bench.document,
    "soak": Bench.soak,
}
_COLUMNS = {
    "decode_tokens_per_s": "Decode, tokens/s",
    "rows_per_step": "Rows a step",
    "tokens_per_s": "Overall, tokens/s",
    "ttft_s": "Median first token, s",
    "longest_gap_s": "Longest gap, s",
}


def report(records: Records) -> str:
    found = {record["run"]: record for record in records}
    rows = [
        [run, *(f"{figures.get(name, 1):.1f}" for name in _COLUMNS)]
        for run, figures in found.items()
        if "tokens_per_s" in figures
    ]
    parts = [table(["Server", *_COLUMNS.values()], rows)]
    if document := found.get("document"):
        sooner = {at: again / reused for at, (again, reused) in enumerate(document["pairs_s"])}
        parts.append(
            f"A reused document's first token comes {spread(sooner, 0)} times sooner. Its first "
            f"question took {document['first_s']:.0f} s."
        )
    if soak := found.get("soak"):
        parts.append(
            f"Resident MiB after each {SOAK_BATCH} of {SOAK_REQUESTS} requests: "
            f"{', '.join(f'{mib:.0f}' for mib in soak['resident_mib'])}."
        )
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "serve.json")
    parser.add_argument("--report", action="store_true", help="print the tables, measure nothing")
    parser.add_argument("--baseline", help=baseline.HELP)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    records = load(options.output)
    skipped = {record["run"] for record in records} | (set() if options.baseline else {BASELINE})
    for run in [] if options.report else [run for run in options.only if run not in skipped]:
        print(run, file=sys.stderr)
        with baseline.environment_of(options.baseline if run == BASELINE else None) as environment:
            records.append({"run": run} | RUNS[run](Bench(environment)))
        save(options.output, records)
    print(report(records))


if __name__ == "__main__":
    main()
