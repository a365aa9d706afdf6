"""A random hybrid of 135M's size at 8,000 tokens: a decode step and the cache, beside stock's."""

import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import kvsift
from benchmarks.in_process import main
from benchmarks.plan import BUDGET
from benchmarks.records import Records
from benchmarks.tables import spread, table
from kvsift.models.attention_hook import CACHE_ARGUMENT

TOKENS, STEPS, ROUNDS = 8000, 16, 5
_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 9,
    "linear_num_value_heads": 9,
    "tie_word_embeddings": True,
}


@torch.no_grad()
def measure(*_: Any) -> Records:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **_SHAPE)).eval()
    ids, stock = torch.randint(1000, 40_000, (1, TOKENS)), DynamicCache(config=model.config)

    def seconds(cache: Any) -> float:
        start = time.perf_counter()
        for token in ids[0, :STEPS]:
            model(token.view(1, 1), **{CACHE_ARGUMENT: cache})
        return (time.perf_counter() - start) / STEPS

    with kvsift.sift(model, budget=BUDGET) as ours:
        for cache in (stock, ours):
            model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        stats = ours.stats()
        sizes = {"kept": stats.cache_bytes / stats.full_cache_bytes, "state": stats.state_bytes}
        return [{"stock_s": seconds(stock), "ours_s": seconds(ours)} | sizes for _ in range(ROUNDS)]


def report(records: Records) -> str:
    steps = {at: own["ours_s"] / own["stock_s"] for at, own in enumerate(records)}
    rows = [
        ["A decode step's time", spread(steps, 2)],
        ["Keys and values", f"{records[0]['kept']:.3f}"],
    ]
    return table(["Measure", "Against stock"], rows)


if __name__ == "__main__":
    main("hybrid", measure, report)
