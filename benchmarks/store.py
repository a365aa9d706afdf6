"""Measures recall and checking. It resumes, and prints a table of all that it has.

Each step of a round runs in a fresh process, as after a restart.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import records
from benchmarks.in_process import QUESTION, prose
from benchmarks.plan import BUDGET, SMALL
from benchmarks.tables import spread, table
from kvsift.engine.model import Model
from kvsift.engine.sampling_params import CheckMode
from kvsift.integrations.loading import open_checkpoint, quieten
from kvsift.reader.answering import Answer, Pipeline
from kvsift.reader.plan import Plan
from kvsift.reader.storing import StoreSettings
from kvsift.store.segments import SEGMENT_TOKENS, LayerShape, SegmentLayout
from kvsift.store.space import stored_files
from kvsift.store.store import Store
from kvsift.store.uncut import UncutKV

Figures = dict[str, float]
ROUNDS = 5
TOKENS = 7860  # About 220 tokens of a prompt then follow its last whole segment, of at most 255.
SUMMARY = "Summarise the text above in detail."
_REPORT_TOKENS, _EXACT_TOKENS = 64, 256
_TURN_SECONDS = 1

# Each row's figure, and the figure that it is divided by.
ROWS = {
    "First token of a new question | A fresh prefill": ("recalled_s", "fresh_s"),
    "The same after a restart | A fresh prefill": ("restarted_s", "fresh_s"),
    "The same with no segment in the page cache | A fresh prefill": ("cold_s", "fresh_s"),
    "First token while storing | A fresh prefill": ("storing_s", "fresh_s"),
    "The time of `report` | Decoding its 64 tokens": ("report_s", "reported_s"),
    "Decode speed under `exact` | The full cache in memory": ("exact_per_s", "full_per_s"),
    "Tokens that `exact` gives | Its passes": ("exact_tokens", "exact_passes"),
    "Leading tokens that equal the full cache's | All 256": ("exact_equal", "exact_tokens"),
    "Peak memory under recall | The full cache": ("recall_bytes", "full_bytes"),
    "Peak memory under `exact` | The full cache": ("exact_bytes", "full_bytes"),
    "A look-up among 10,000 segments | Among 1,000": ("large_store_s", "small_store_s"),
}


class Round:
    """One text, and a folder for its store. Most methods are steps that give figures."""

    def __init__(self, model: str, number: int, folder: str, tokens: int = TOKENS) -> None:
        self._name, self._number, self._folder, self._tokens = model, number, folder, tokens

    def first_question(self, store: bool, pipe: Any) -> None:
        """Answers a question each time that the parent says so, and sends back its figures."""
        self._load()
        pipeline = self._pipeline(None, store, BUDGET)
        pipe.send(None)
        pipe.recv()
        first = pipeline.ask(self._text, "Who is this text for?", None, {"max_new_tokens": 2}, None)
        pipe.send({"full_bytes": first.full_cache_bytes})
        pipe.recv()
        second = pipeline.ask(self._text, QUESTION, None, {"max_new_tokens": 2}, None)
        assert first.recalled_tokens == 0 < second.recalled_tokens
        pipe.send({"recalled_s": second.ttft_s})

    def prefills(self) -> Figures:
        """Times a prefill with a store and one without, in two processes that take turns.

        The machine's speed drifts by far more than the store costs. So each process is stopped,
        with all its threads, while the other has its second.
        """
        context, waiting, figures = multiprocessing.get_context("spawn"), {}, Figures()
        for name in ("fresh_s", "storing_s")[:: -1 if self._number % 2 else 1]:
            ours, theirs = context.Pipe()
            process = context.Process(
                target=self.first_question, args=(name == "storing_s", theirs)
            )
            process.start()
            ours.recv()
            assert process.pid is not None
            os.kill(process.pid, signal.SIGSTOP)
            ours.send(None)
            waiting[name], figures[name] = (process, process.pid, ours), 0
        workers = dict(waiting)
        try:
            while waiting:
                for name, (_, pid, pipe) in list(waiting.items()):
                    started = time.perf_counter()
                    os.kill(pid, signal.SIGCONT)
                    if pipe.poll(_TURN_SECONDS):
                        figures |= waiting.pop(name)[2].recv()
                    else:
                        os.kill(pid, signal.SIGSTOP)
                    figures[name] += time.perf_counter() - started
            (pipe := workers["storing_s"][2]).send(None)
            return figures | pipe.recv()
        finally:
            for process, _, _ in workers.values():
                process.kill()

    def restarted(self) -> Figures:
        self._load()
        return {"restarted_s": self._ask(QUESTION).ttft_s}

    def cold(self) -> Figures:
        self._load()
        for file in stored_files(Path(self._folder)):
            with file.path.open("rb") as opened:
                os.fsync(opened.fileno())
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return {"cold_s": self._ask(QUESTION).ttft_s}

    def checking(self, tokens: int = _EXACT_TOKENS) -> Figures:
        self._load()
        self._ask(SUMMARY, "exact", 8)  # A kernel may have to be built.
        report = self._ask(SUMMARY, "report", _REPORT_TOKENS)
        # The machine's speed drifts, so the full cache is timed before and after.
        before = self._ask(SUMMARY, None, tokens, budget=None)
        exact = self._ask(SUMMARY, "exact", tokens)
        after = self._ask(SUMMARY, None, tokens, budget=None)
        assert report.check is not None
        assert exact.check is not None
        pairs = enumerate(zip(exact.token_ids, before.token_ids, strict=True))
        return {
            "report_s": report.check.seconds,
            "reported_s": (_REPORT_TOKENS - 1) / report.tokens_per_s - report.check.seconds,
            "exact_per_s": exact.tokens_per_s,
            "full_per_s": (before.tokens_per_s + after.tokens_per_s) / 2,
            "exact_tokens": len(exact.token_ids),
            "exact_passes": exact.check.passes,
            "exact_equal": next((n for n, (a, b) in pairs if a != b), tokens),
        }

    def recall_memory(self) -> Figures:
        return {"recall_bytes": self._peak_bytes(None, _REPORT_TOKENS)}

    def exact_memory(self) -> Figures:
        return {"exact_bytes": self._peak_bytes("exact", _EXACT_TOKENS)}

    def look_up(self, segments: int = 1000) -> Figures:
        """Times the look-up of 30 tiny segments, so that checksums do not hide the index."""
        layout = SegmentLayout([LayerShape(1, 1, 1, torch.float16)])
        zeros, seconds = torch.zeros(1, segments * SEGMENT_TOKENS, 1), {}
        stores = {
            name: Store(Path(self._folder, name)) for name in ("small_store_s", "large_store_s")
        }
        for (name, store), prompts in zip(stores.items(), (1, 10), strict=True):
            seconds[name] = list[float]()
            for token in range(prompts):
                uncut = UncutKV(store, "model", layout, [token] * zeros.shape[1], False)
                uncut.record(0, zeros, zeros, zeros.shape[1])
        for _ in range(200):
            for name, store in stores.items():
                started = time.perf_counter()
                (
                    uncut := UncutKV(store, "model", layout, [0] * 30 * SEGMENT_TOKENS, False)
                ).look_up()
                seconds[name].append(time.perf_counter() - started)
                assert len(uncut.segments) == min(30, segments)
        return {name: median(times) for name, times in seconds.items()}

    def _load(self) -> None:
        quieten(progress_bars=False)
        self._model = _never_ending(open_checkpoint(self._name, evicts=True, device="cpu").load())
        tokenizer = self._model.prompts.tokenizer
        text = prose(tokenizer, (self._number + 1) * self._tokens)
        self._text = tokenizer.decode(tokenizer.encode(text, verbose=False)[-self._tokens :])

    def _pipeline(self, check: CheckMode | None, store: bool, budget: int | None) -> Pipeline:
        plan = Plan.of("auto" if budget else "full", budget, None)
        pipeline = Pipeline(
            self._model, plan, storing=StoreSettings.of(store and self._folder, None, check)
        )
        pipeline.engine.warm_up()
        return pipeline

    def _ask(
        self,
        question: str,
        check: CheckMode | None = None,
        tokens: int = 2,
        budget: int | None = BUDGET,
    ) -> Answer:
        pipeline = self._pipeline(check, True, budget)
        return pipeline.ask(self._text, question, None, {"max_new_tokens": tokens}, None)

    def _peak_bytes(self, check: CheckMode | None, tokens: int) -> int:
        """Returns the most memory held above the loaded model, without the mapped files."""
        self._load()
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory would hide what is allocated next.
        ours, theirs = multiprocessing.Pipe()
        # Linux keeps no peak of this figure, so another process samples it.
        sampler = multiprocessing.get_context("fork").Process(
            target=_sample_peak, args=(os.getpid(), theirs)
        )
        base = _anonymous_bytes(os.getpid())
        sampler.start()
        answer = self._ask(SUMMARY, check, tokens)
        assert answer.recalled_tokens
        ours.send(None)
        return ours.recv() - base


def _never_ending(model: Model) -> Model:
    """Takes away a model's stop tokens, so that every answer has the same length."""
    model.__class__ = type("NeverEnding", (type(model),), {"stop_tokens": []})
    return model


def _anonymous_bytes(process: int) -> int:
    return 1024 * int(
        re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]
    )


def _sample_peak(process: int, pipe: Any) -> None:
    peak = 0
    while not pipe.poll(0.001):
        peak = max(peak, _anonymous_bytes(process))
    pipe.send(peak)


def measure(model: str, number: int) -> Figures:
    with tempfile.TemporaryDirectory(dir=records.ROOT / "build") as folder:
        run = Round(model, number, folder)
        figures = run.prefills()
        steps: list[Callable[[], Figures]] = [run.restarted, run.cold, run.checking]
        if model == SMALL:  # llama.cpp loads the full cache, and a look-up needs no engine.
            steps += [run.recall_memory, run.exact_memory, run.look_up]
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as process:
            for step in steps:
                figures |= process.submit(step).result()
    return figures


def report(measured: records.Records) -> str:
    engines, rows = list(dict.fromkeys(record["engine"] for record in measured)), []
    for title, (figure, base) in ROWS.items():
        ratios = (
            {
                r["round"]: r[figure] / r[base]
                for r in measured
                if r["engine"] == engine and figure in r
            }
            for engine in engines
        )
        rows.append([title, *(spread(series, 3 if base == "fresh_s" else 2) for series in ratios)])
    return table(["Measure", "Against", *engines], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.store", description=__doc__)
    parser.add_argument("--gguf", help="measure llama.cpp on this file, and not the paged engine")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--output", type=Path, default=records.ROOT / "build" / "store.json")
    parser.add_argument("--report", action="store_true", help="print the table, measure nothing")
    options = parser.parse_args()
    measured, engine = records.load(options.output), "llama.cpp" if options.gguf else "paged"
    (records.ROOT / "build").mkdir(exist_ok=True)
    for number in range(
        sum(r["engine"] == engine for r in measured), 0 if options.report else options.rounds
    ):
        print(f"Round {number + 1} of {options.rounds}", file=sys.stderr)
        measured.append(
            {"engine": engine, "round": number} | measure(options.gguf or SMALL, number)
        )
        records.save(options.output, measured)
    print(report(measured))


if __name__ == "__main__":
    main()
