"""Times kvsift and llama.cpp in one process. They take turns, since the machine's speed drifts."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

import kvsift
from benchmarks.clients import CLIENTS, Chat, Server, Stream, started
from benchmarks.gguf.files import LARGE, SMALL, gguf_of
from benchmarks.gguf.rival import Rival
from benchmarks.in_process import prose
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.llama_cpp.layouts import State
from kvsift.llama_cpp.sequence import Kept, LlamaSequence
from kvsift.text.output_stream import ChatStream

BUDGET, STEPS, CHUNK = 512, 256, 768
QUESTION = "Summarise this text at length."
_TURN = 16  # Each contender decodes this many steps in its turn.
_SETTINGS = {"on": True, "off": False}

Figures = dict[str, float]


def _loaded(name: str) -> Any:
    return kvsift.load_gguf(gguf_of(name))[0]


def _request(model: Any, ids: list[int]) -> Request:
    prompt = Prompt(ids, question=model.prompts.question_tokens(QUESTION))
    return Request(prompt, SamplingParams(max_new_tokens=STEPS + 1), (), ChatStream(model.prompts))


def _decode_in_turns(scheduler: Scheduler, rivals: dict[Rival, int]) -> float:
    """Returns kvsift's tokens a second. Each rival takes its number of steps in each turn."""
    seconds = 0.0
    for _ in range(STEPS // _TURN):
        begun = time.perf_counter()
        steps = sum(scheduler.decode() for _ in range(_TURN))
        seconds += time.perf_counter() - begun
        assert steps == _TURN
        for rival, count in rivals.items():
            rival.decode(count)
    return STEPS / seconds


def _prefill_in_turns(
    model: Any, chunk: int | None, ids: list[int], rivals: Collection[Rival]
) -> tuple[Scheduler, float]:
    """Returns kvsift's seconds to the first token. The rivals keep pace with it, pass by pass."""
    scheduler = Scheduler(model.engine(Policy.of("auto", BUDGET, Mode(chunk=chunk))))
    runner, work = model.runner, 0

    def keep_pace(more: int) -> None:
        nonlocal work
        work += more
        for rival in rivals:
            rival.prefill(ids, work // len(runner.geometry().calls))

    runner.copying = None  # A first answer pays for this probe, so each does here.
    runner.on_work, begun = keep_pace, time.perf_counter()
    scheduler.start([_request(model, ids)])
    seconds = time.perf_counter() - begun - sum(rival.prefill_seconds for rival in rivals)
    runner.on_work = None
    for rival in rivals:
        rival.prefill(ids)
    return scheduler, seconds


def small() -> Figures:
    """Reads a prompt of 8,000 tokens, less the answer that must fit the context, and answers it."""
    model = _loaded(SMALL)
    ids = model.prompts.question(prose(model.prompts.tokenizer, 7880), QUESTION)
    weights, cells = model.runner.weights, len(ids) + STEPS
    rivals = {f"full_{name}": Rival(weights, cells, flash) for name, flash in _SETTINGS.items()}
    scheduler, seconds = _prefill_in_turns(model, None, ids, rivals.values())
    figures = {"tokens": len(ids), "whole_ttft_s": seconds}
    figures |= {f"{name}_ttft_s": rival.prefill_seconds for name, rival in rivals.items()}

    faster = min(_SETTINGS, key=lambda name: rivals[f"full_{name}"].prefill_seconds)
    beside_chunks = Rival(weights, cells, _SETTINGS[faster])
    figures["chunks_ttft_s"] = _prefill_in_turns(model, CHUNK, ids, [beside_chunks])[1]
    figures["beside_chunks_ttft_s"] = beside_chunks.prefill_seconds

    for name, flash in _SETTINGS.items():
        rivals[f"limit_{name}"] = Rival(weights, BUDGET + STEPS, flash)
        rivals[f"limit_{name}"].prefill(ids[-BUDGET:])
    figures["ours"] = _decode_in_turns(scheduler, dict.fromkeys(rivals.values(), _TURN))
    return figures | {name: rival.tokens_per_s for name, rival in rivals.items()}


def _random_state(model: Any, cells: int, ids: list[int]) -> State:
    geometry = model.runner.geometry()
    keys, values = (
        [torch.randn(cells, layer.shape[1]).half() for layer in layers]
        for layers in (geometry.cells.keys, geometry.cells.values)
    )
    return geometry.sample.partial().with_cells(geometry.cells.holding(keys, values, ids))


def large(tokens: int) -> Figures:
    """Decodes from caches of random values, which spares a prefill of up to an hour."""
    model, ids = _loaded(LARGE), [1000] * tokens
    engine, weights = model.engine(Policy.of("auto", BUDGET)), model.runner.weights
    engine.warm_up()
    rivals, full = {}, _random_state(model, tokens, ids)
    for name, flash in _SETTINGS.items():
        rivals[f"full_{name}"] = Rival(weights, tokens + STEPS, flash)
        rivals[f"full_{name}"].restore(full, tokens)
    del full
    # This is the sequence that a prefill leaves: twice the budget, with its late cut to come.
    sequence = LlamaSequence(geometry := model.runner.geometry(), weights.lock, engine.schedule())
    wide = engine.schedule().kept(tokens, wide=True)
    positions = torch.linspace(0, tokens - 1, wide).int()
    sequence.tokens, sequence.is_wide, sequence.state = ids, True, _random_state(model, wide, ids)
    sequence.checkpoint = sequence.state.partial()
    sequence.kept = Kept(
        tokens, tuple(positions.expand(layer.heads, -1) for layer in geometry.layers)
    )
    sequence.end_prefill(STEPS)
    request, scheduler = _request(model, ids), Scheduler(engine)
    request.sequence = sequence
    scheduler.begin([request], torch.randn(1, model.vocabulary))
    # A full cache's step does not change over 256 tokens, so 32 of them give its speed.
    ours = _decode_in_turns(scheduler, dict.fromkeys(rivals.values(), 2))
    assert sequence.held == BUDGET + STEPS
    return {"ours": ours} | {name: rival.tokens_per_s for name, rival in rivals.items()}


def _streams_in_turns(
    running: Server, chats: list[Chat], rivals: Collection[Rival]
) -> tuple[list[Stream], float]:
    """Returns the answers and their seconds. The server is stopped during the rivals' turns."""
    has_begun = threading.Semaphore(0)
    lengths: dict[str, Any] = {"max_tokens": STEPS + 1, "min_tokens": STEPS + 1}
    with ThreadPoolExecutor(1) as pool:
        burst = pool.submit(running.streams, chats, on_decoding=has_begun.release, **lengths)
        for _ in chats:  # A stop during a prefill would count in the server's own time for that.
            assert has_begun.acquire(timeout=60)
        turns = []
        for _ in range(STEPS // _TURN):
            begun = time.perf_counter()
            with running.stopped():
                for rival in rivals:
                    rival.decode(_TURN)
            turns.append((begun, ended := time.perf_counter()))
            # The server's turn is as long as a rival's, so it keeps pace on any machine.
            wait([burst], timeout=(ended - begun) / len(rivals))
    streams = burst.result()
    first, last = min(s.sent for s in streams), max(s.arrivals[-1] for s in streams)
    stopped = sum(max(0, min(end, last) - start) for start, end in turns)
    return streams, last - first - stopped


def server() -> Figures:
    """Answers eight chats at once. Each asks a second question, so that they start together."""
    model = _loaded(SMALL)
    text, weights = prose(model.prompts.tokenizer, 1200), model.runner.weights
    settings = {
        "on_unified": (True, True),
        "on_streams": (True, False),
        "off_streams": (False, False),
    }
    rivals = {
        name: Rival(weights, BUDGET + STEPS, flash, CLIENTS, unified)
        for name, (flash, unified) in settings.items()
    }
    ids = model.prompts.question(text, QUESTION)
    for rival in rivals.values():
        rival.prefill(ids[-BUDGET:])
    arguments = "kvsift", "serve", f"--model={gguf_of(SMALL)}", f"--budget={BUDGET}", "--name=m"
    with started("m", *arguments) as running:
        chats = []
        for client in range(CLIENTS):
            first = {"role": "user", "content": f"Notes {client}\n\n{text}\n\nWhat is this about?"}
            answer = {"role": "assistant", "content": running.answer([first], max_tokens=20)}
            chats.append([first, answer, {"role": "user", "content": QUESTION}])
        running.streams(chats, max_tokens=64, min_tokens=64)  # The server makes its contexts now.
        before = running.metrics()
        streams, seconds = _streams_in_turns(running, chats, rivals.values())
        spent = {name: value - before.get(name, 0) for name, value in running.metrics().items()}
    tokens = sum(stream.tokens - 1 for stream in streams)
    figures = {
        "ours": tokens / (seconds - spent["kvsift_reading_seconds_total"]),
        "ours_with_prefill": tokens / seconds,
        "mean_batch": tokens / spent["kvsift_decode_steps_total"],
    }
    return figures | {f"limit_{name}": rival.tokens_per_s for name, rival in rivals.items()}
