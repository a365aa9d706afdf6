"""Stock transformers and kvpress at their best: in a bare decode loop, and kvpress compiled too."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.integrations import sdpa_attention

from benchmarks.meters import PeakMemory, TokenClock, now
from benchmarks.plan import BUDGET, LONG_STEPS, NEW_TOKENS, STEPS


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _snapkv(model: Any, tokens: int) -> Any:
    from kvpress import SnapKVPress

    ratio = 1 - (BUDGET + 0.25) / tokens  # So that either rounding gives the budget.
    return SnapKVPress(compression_ratio=ratio, window_size=32, kernel_size=7)(model)


def prefill(model: Any, ids: Tensor, press: bool) -> tuple[Any, Tensor]:
    cache = DynamicCache()
    with _snapkv(model, ids.shape[1]) if press else contextlib.nullcontext():
        logits = model(ids, logits_to_keep=1, **{_cache_argument(model): cache}).logits
    if cache.get_seq_length() != (BUDGET if press else ids.shape[1]):
        raise RuntimeError(f"The peer kept {cache.get_seq_length()} tokens.")
    return cache, logits


def _decode(
    step: Callable[[Tensor, int], Tensor], logits: Tensor, clock: TokenClock, count: int
) -> None:
    for index in range(count - 1):
        logits = step(clock(None, logits).argmax(dim=-1), index)
    clock(None, logits)


def _stepper(model: Any, forward: Any, cache: Any, seen: int, held: int) -> Any:
    argument = _cache_argument(model)
    by_slot = "cache_position" in inspect.signature(model.forward).parameters

    def step(tokens: Tensor, index: int) -> Tensor:
        more = {argument: cache}
        if by_slot:
            more["cache_position"] = tokens.new_full((1,), held + index)
        return forward(tokens, position_ids=tokens.new_full((1, 1), seen + index), **more).logits

    return step


def measure(model: Any, ids: Tensor, press: bool) -> dict[str, Any]:
    batch, seen = ids.shape
    held = BUDGET if press else seen
    cache, logits = prefill(model, ids[:, : BUDGET + 8], press)  # Pays the costs of first use.
    _stepper(model, model, cache, BUDGET + 8, cache.get_seq_length())(ids[:, :1], 0)
    del cache

    memory, clock = PeakMemory(model.device), TokenClock(model.device, batch, NEW_TOKENS)
    cache, logits = prefill(model, ids, press)
    _decode(_stepper(model, model, cache, seen, held), logits, clock, NEW_TOKENS)
    figures: dict[str, Any] = clock.figures() | {"peak_mib": memory.mib()}
    if not press:
        return figures
    # A static cache is attended to whole, so each length of answer gets one of its own size.
    (short, warmup_s), (long, _) = (
        compiled(model, cache, logits, seen, held, steps) for steps in (STEPS, LONG_STEPS)
    )
    speeds = {"compiled_tokens_per_s": short, "compiled_long_tokens_per_s": long}
    return figures | speeds | {"warmup_s": warmup_s}


def compiled(
    model: Any, cache: Any, logits: Tensor, seen: int, held: int, steps: int = STEPS
) -> tuple[float, float]:
    """Returns tokens a second, and the seconds spent compiling.

    kvpress cannot press a static cache, so what it kept is copied into one.
    """
    warm_steps = 3
    static = StaticCache(config=model.config, max_cache_len=held + warm_steps + steps + 1)
    slots = {"cache_position": torch.arange(held, device=model.device)}
    for index, layer in enumerate(cache.layers):
        static.update(layer.keys[:, :, :held], layer.values[:, :, :held], index, slots)
    if model.device.type == "cuda":
        forward = torch.compile(model.forward, mode="reduce-overhead", dynamic=False)
    else:
        # Under a static cache's mask, transformers would copy the keys for each query head.
        sdpa_attention.use_gqa_in_sdpa = lambda *_, **__: True
        # Threads the matrix-vector products, which is most of what compiling gains on a CPU.
        threaded: Any = {"post_grad_fusion_options": {"decompose_mm_pass": {}}}
        forward = torch.compile(model.forward, options=threaded, dynamic=False)
    step, start = _stepper(model, forward, static, seen, held), now(model.device)
    for index in range(warm_steps):
        logits = step(logits.argmax(dim=-1), index).clone()
    warmup_s = now(model.device) - start
    clock = TokenClock(model.device, len(logits), steps + 1)
    _decode(lambda tokens, index: step(tokens, warm_steps + index), logits, clock, steps + 1)
    return clock.speed(steps), warmup_s
