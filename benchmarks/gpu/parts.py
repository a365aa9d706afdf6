"""What is measured. Each part is named for the `ratio` among its figures."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import ours, peers
from benchmarks.gpu.bench import Bench
from benchmarks.gpu.chunk_kernels import triton_against_varlen_flash
from benchmarks.meters import PeakMemory, now
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.serving import ServedRequest, ServingScheduler, reservation_bytes
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.paged.engine import PagedEngine

Figures = dict[str, float]


def _steps_per_second(bench: Bench, rows: int, budget: int, steps: int, **mode: Any) -> float:
    """By the scheduler, as the reader decodes."""
    engine = PagedEngine(bench.model, Policy.of("auto", budget, Mode(**mode)))
    prompts = bench.ids(rows, 8192).tolist()
    for count, own in ((steps // 4, [ids[: 2 * budget] for ids in prompts]), (steps, prompts)):
        scheduler, params = Scheduler(engine), SamplingParams(max_new_tokens=count + 1)
        scheduler.start([Request(Prompt(ids), params) for ids in own])
        start = now(bench.device)
        scheduler.run()
    return steps / (now(bench.device) - start)


def decode(bench: Bench, rows: int, budget: int) -> Figures:
    budget, steps = bench.budget(budget), bench.tokens(512)
    speed = _steps_per_second(bench, rows, budget, steps)
    least = bench.least_step_seconds(rows, budget + steps / 2)
    return {"ratio": speed * least, "tokens_per_s": rows * speed}


def decode_under_generate(bench: Bench) -> Figures:
    ids, steps, budget = bench.ids(1, 8192), bench.tokens(512), bench.budget()
    for count in (3, steps):
        speed = ours.generate(bench.model, ids, count, budget=budget)[0]["long_tokens_per_s"]
    return {"ratio": speed * bench.least_step_seconds(1, budget + steps / 2), "tokens_per_s": speed}


def hold(bench: Bench) -> Figures:
    speed = partial(_steps_per_second, bench, 1, bench.budget(), bench.tokens(512))
    return {"ratio": speed(hold=True) / speed()}


def first_token(bench: Bench, rows: int, tokens: int, **setting: Any) -> Figures:
    ids, times = bench.ids(rows, tokens), 3 if rows * tokens < 2**15 else 1
    memory = PeakMemory(bench.device)
    seconds, peak = bench.seconds(partial(bench.prefill, ids, **setting), times), memory.mib()
    stock = bench.stock_seconds(ids, times)
    return {"ratio": seconds / stock, "seconds": seconds, "stock_s": stock, "peak_mib": peak}


def first_token_in_chunks(bench: Bench) -> Figures:
    return first_token(bench, 1, 131_072, chunk=bench.tokens(4096))


def serve(bench: Bench, clients: int = 64) -> Figures:
    """The server's scheduler, without HTTP or a tokenizer."""
    ids, budget, new = bench.ids(clients, 8192), bench.budget(), bench.tokens(1024)
    engine = PagedEngine(bench.model, Policy.of("auto", budget))
    each = reservation_bytes(engine, budget + new)
    scheduler = ServingScheduler(engine, 2 * clients * each, clients)

    def request(own: list[int]) -> ServedRequest:
        served = ServedRequest(Prompt(own), SamplingParams(max_new_tokens=new))
        served.prompt_ids, served.settings, served.document = own, None, []
        served.reserved_bytes, served.policy = each, engine.policy
        return served

    requests, start = list(map(request, ids.tolist())), now(bench.device)
    scheduler.submit(requests)
    while scheduler.waiting or scheduler.running:
        scheduler.step()
    seconds = now(bench.device) - start
    if any(len(own.tokens) != new for own in requests):
        raise RuntimeError("A request failed.")
    ideal = clients * bench.stock_seconds(ids[:1])
    ideal += new * bench.least_step_seconds(clients, budget + new / 2)
    return {"ratio": ideal / seconds, "tokens_per_s": clients * new / seconds}


def compiled_peer(bench: Bench) -> Figures:
    """kvpress decodes with transformers' own code, so this is its speed without installing it."""
    ids = bench.ids(1, 512)
    cache, logits = peers.prefill(bench.model, ids, press=False)
    speed, _ = peers.compiled(bench.model, cache, logits, ids.shape[1], ids.shape[1])
    torch.compiler.reset()
    return {"ratio": speed * bench.least_step_seconds(1, ids.shape[1]), "tokens_per_s": speed}


PARTS: dict[str, Callable[[Bench], Figures]] = {
    "Decode, 1 row, against the limit": partial(decode, rows=1, budget=512),
    "The same under `generate`": decode_under_generate,
    "Decode, 32 rows, against the limit": partial(decode, rows=32, budget=512),
    "The same at budget 2,048": partial(decode, rows=32, budget=2048),
    "Decode with `hold`, against without": hold,
    "First token against stock, 8K": partial(first_token, rows=1, tokens=8192),
    "First token against stock, 32 x 4K": partial(first_token, rows=32, tokens=4096),
    "First token against stock, 64 x 256": partial(first_token, rows=64, tokens=256),
    "First token against stock, `h2o`, 32K": partial(
        first_token, rows=1, tokens=32_768, policy="h2o"
    ),
    "A chunk's attention: Triton's time against varlen flash's": triton_against_varlen_flash,
    "64 clients, against stock's prefill and decoding at the limit": serve,
    "First token against stock, 128K in chunks": first_token_in_chunks,
    "Decode of a compiled static cache, as kvpress's, against the limit": compiled_peer,
}
