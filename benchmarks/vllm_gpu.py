"""Throughput and latency inside vLLM on a GPU, beside plain vLLM and its FP8 cache.

Each runs with a pool that holds every request, and with one that holds an eighth of them.
The last setting leaves the size to vLLM's default, the extensible KV cache.
"""

import argparse
import json
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.records import ROOT, Records, load, save
from benchmarks.tables import table
from kvsift.eviction.policy import KEEP_ALL

MEMORY = {"short": 1 / 8, "ample": 1.05, "default": None}
CONTENDERS = ("plain", "fp8", "kvsift", "kvsift, hold")
_COLUMNS = {
    "tokens_per_s": "Tokens/s",
    "ttft_s": "Median first token, s",
    "step_ms": "Median ms a token",
}


def measure(options: argparse.Namespace, contender: str, memory: str) -> dict[str, float]:
    import torch
    from transformers import AutoConfig
    from vllm import LLM, SamplingParams

    import kvsift.vllm
    from kvsift.paged.memory_plan import Sizes

    sizes = Sizes.of(AutoConfig.from_pretrained(options.model), torch.bfloat16, torch.device("cpu"))
    assert sizes is not None
    length = options.prompt + options.answer
    engine: dict[str, Any] = {"max_model_len": length}
    if share := MEMORY[memory]:
        uncut = options.requests * length * sizes.schedule(KEEP_ALL).token_bytes
        engine["kv_cache_memory_bytes"] = int(share * uncut)
    if contender == "fp8":
        engine["kv_cache_dtype"] = "fp8"
    elif contender != "plain":
        engine |= kvsift.vllm.options(budget=options.budget, hold="hold" in contender)
    llm, draws = (
        LLM(options.model, disable_log_stats=False, **engine | options.engine),
        random.Random(0),
    )

    def run(requests: int) -> list[Any]:
        ids = (draws.choices(range(sizes.vocabulary), k=options.prompt) for _ in range(requests))
        params = SamplingParams(max_tokens=options.answer, temperature=0, ignore_eos=True)
        return llm.generate([{"prompt_token_ids": prompt} for prompt in ids], params)

    run(1)
    start, times = time.perf_counter(), [output.metrics for output in run(options.requests)]
    decoding = median(t.last_token_ts - t.first_token_ts for t in times)
    return {
        "tokens_per_s": options.requests * options.answer / (time.perf_counter() - start),
        "ttft_s": median(t.first_token_latency for t in times),
        "step_ms": 1000 * decoding / (options.answer - 1),
    }


def report(records: Records) -> str:
    rows = [
        [row["memory"], row["contender"], *(f"{row[n]:.1f}" for n in _COLUMNS)] for row in records
    ]
    return table(["Memory", "Engine", *_COLUMNS.values()], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_gpu", description=__doc__)
    parser.add_argument("model")
    for name, default in {"requests": 32, "prompt": 8192, "answer": 1024, "budget": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="more arguments of LLM, as JSON"
    )
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "vllm-gpu.json")
    options = parser.parse_args()
    records = load(options.output)
    done = {(row["memory"], row["contender"]) for row in records}
    for memory, contender in ((m, c) for m in MEMORY for c in options.only if (m, c) not in done):
        # Each run has a new process, since an engine does not free all of its GPU memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(measure, options, contender, memory).result()
        records.append({"memory": memory, "contender": contender} | figures)
        save(options.output, records)
    print(report(records))


if __name__ == "__main__":
    main()
