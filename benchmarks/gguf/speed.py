"""Times kvsift and llama.cpp in one process. They take turns at decoding, since speed drifts."""

import time
from functools import cache
from typing import Any

import torch

import kvsift
from benchmarks.clients import CLIENTS, started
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


@cache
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


def small(is_reversed: bool) -> Figures:
    """Reads a prompt of 8,000 tokens, less the answer that must fit the context, and answers it."""
    model = _loaded(SMALL)
    ids, weights = (
        model.prompts.question(prose(model.prompts.tokenizer, 7880), QUESTION),
        model.runner.weights,
    )
    rivals = {
        f"full_{name}": Rival(weights, len(ids) + STEPS, flash) for name, flash in _SETTINGS.items()
    }
    limits = {
        f"limit_{name}": Rival(weights, BUDGET + STEPS, flash) for name, flash in _SETTINGS.items()
    }
    schedulers = {
        name: Scheduler(model.engine(Policy.of("auto", BUDGET, Mode(chunk=chunk))))
        for name, chunk in (("whole", None), ("chunks", CHUNK))
    }
    figures: Figures = {"tokens": len(ids)}
    for name in ["full_off", "whole", "full_on", "chunks"][:: -1 if is_reversed else 1]:
        begun = time.perf_counter()
        if name in rivals:
            rivals[name].prefill(ids)
        else:
            model.runner.copying = None  # A first answer pays for this probe, so each does here.
            schedulers[name].start([_request(model, ids)])
        figures[f"{name}_ttft_s"] = time.perf_counter() - begun
    for limit in limits.values():
        limit.prefill(ids[-BUDGET:])
    rivals |= limits
    figures["ours"] = _decode_in_turns(schedulers["whole"], dict.fromkeys(rivals.values(), _TURN))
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
        for rival in rivals.values():
            rival.decode(STEPS // 2)
        before = running.metrics()
        streams = running.streams(chats, max_tokens=STEPS + 1, min_tokens=STEPS + 1)
        spent = {name: value - before.get(name, 0) for name, value in running.metrics().items()}
    for rival in rivals.values():
        rival.decode(STEPS // 2)
    seconds = max(s.arrivals[-1] for s in streams) - min(s.sent for s in streams)
    tokens = sum(stream.tokens - 1 for stream in streams)
    figures = {
        "ours": tokens / (seconds - spent["kvsift_reading_seconds_total"]),
        "ours_with_prefill": tokens / seconds,
        "mean_batch": tokens / spent["kvsift_decode_steps_total"],
    }
    return figures | {f"limit_{name}": rival.tokens_per_s for name, rival in rivals.items()}
