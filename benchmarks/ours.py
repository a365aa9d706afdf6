"""kvsift, under the model's own `generate`."""

import zlib
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

import kvsift
from benchmarks.meters import PeakMemory, TokenClock, WeightReads
from benchmarks.plan import BUDGET, NEW_TOKENS

OTHER_LENGTHS = range(7, 1000, 50)


def generate(
    model: Any,
    ids: Tensor,
    policy: str,
    compile: bool,
    count: int,
    limit: WeightReads | None = None,
    **mode: Any,
) -> tuple[dict[str, float], kvsift.Stats, Tensor]:
    clock = TokenClock(model.device, len(ids), count, limit)
    with kvsift.sift(model, policy, budget=BUDGET, compile=compile, **mode) as cache:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,  # The name that every supported transformers accepts.
            max_new_tokens=count,
            eos_token_id=None,
            logits_processor=LogitsProcessorList([clock]),
        )
    stats = cache.stats()
    if stats.compiled != compile:
        raise RuntimeError("The decode step did not compile.")
    return clock.figures(), stats, output


def measure(model: Any, ids: Tensor, policy: str, compile: bool) -> dict[str, Any]:
    generate(model, ids[:, : BUDGET + 8], policy, compile, 2)  # Pays the costs of first use.
    limit = WeightReads(model) if compile else None
    memory = PeakMemory(model.device)
    figures, _, output = generate(model, ids, policy, compile, NEW_TOKENS, limit)
    if limit is not None:
        figures["limit_tokens_per_s"] = len(ids) * limit.per_second()
    checksum = zlib.crc32(str(output.tolist()).encode())
    return figures | {"peak_mib": memory.mib(), "answer_checksum": checksum}


def warm_up(model: Any, ids: Tensor, other_lengths: bool) -> dict[str, Any]:
    def seconds(length: int) -> float:
        return generate(model, ids[:, :length], "graphkv:snapkv", True, 3)[1].warmup_s

    figures = {"warmup_s": seconds(BUDGET + 8)}
    if other_lengths:
        figures["recompiled"] = sum(seconds(length) > 0 for length in OTHER_LENGTHS)
        figures["prompts"] = len(OTHER_LENGTHS)
    return figures
