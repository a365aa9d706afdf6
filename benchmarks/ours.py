"""kvsift, under the model's own `generate`. Only public names, so that any release can run it."""

import zlib
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

import kvsift
from benchmarks.meters import PeakMemory, TokenClock, WeightReads
from benchmarks.plan import BUDGET, NEW_TOKENS


def generate(
    model: Any, ids: Tensor, count: int, limit: WeightReads | None = None, **setting: Any
) -> tuple[dict[str, float], kvsift.Stats, Tensor]:
    clock = TokenClock(model.device, len(ids), count, limit)
    setting.setdefault("budget", BUDGET)
    with kvsift.sift(model, **setting) as cache:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            past_key_values=cache,  # The name that every supported transformers accepts.
            max_new_tokens=count,
            eos_token_id=None,
            logits_processor=LogitsProcessorList([clock]),
        )
    stats = cache.stats()
    if stats.compiled != setting.get("compile", False):
        raise RuntimeError("The decode step did not compile.")
    return clock.figures(), stats, output


def measure(model: Any, ids: Tensor, **setting: Any) -> dict[str, Any]:
    first_use = generate(model, ids[:, : BUDGET + 8], 2, **setting)[1]
    limit = WeightReads(model) if first_use.compiled else None
    memory = PeakMemory(model.device)
    figures, _, output = generate(model, ids, NEW_TOKENS, limit, **setting)
    if limit is not None:
        figures |= {"limit_tokens_per_s": limit.per_second(), "warmup_s": first_use.warmup_s}
    checksum = zlib.crc32(str(output.tolist()).encode())
    return figures | {"peak_mib": memory.mib(), "answer_checksum": checksum}
