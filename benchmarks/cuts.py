"""The operators of `auto`'s late cut, for 16 rows against one.

The model is a random Llama with the layers and heads of Llama-3-8B. It is narrow, since the count
does not depend on the widths.
"""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvsift
from benchmarks.operators import counting_operators
from benchmarks.tables import table
from benchmarks.vllm_cut import late_cut_operators
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.policy import Policy
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.paged.engine import PagedEngine

ROWS, BUDGET, NEW_TOKENS = 16, 40, 18
LENGTH = 600  # Prompts this long are not packed, so each row's blocks are allocated apart.


def _prompts(model: Any, rows: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, model.config.vocab_size, (rows, LENGTH + rows), generator=generator)


def in_the_scheduler(model: Any, rows: int) -> int:
    prompts = [ids[row:] for row, ids in enumerate(_prompts(model, rows).tolist())]
    requests = [Request(Prompt(ids), SamplingParams(max_new_tokens=NEW_TOKENS)) for ids in prompts]
    with counting_operators(PagedEngine, "cut") as counts:
        Scheduler(PagedEngine(model, Policy.of("auto", BUDGET))).run(requests)
    return sum(counts)


def under_sift(model: Any, rows: int) -> int:
    ids = _prompts(model, rows)
    mask = torch.ones_like(ids).triu()  # Each row is one token shorter than the one before.
    options = {"attention_mask": mask, "max_new_tokens": NEW_TOKENS, "eos_token_id": None}
    with (
        counting_operators(PagedEngine, "cut") as counts,
        kvsift.sift(model, budget=BUDGET) as cache,
    ):
        model.generate(ids, **options, **{CACHE_ARGUMENT: cache})
    return sum(counts)


def in_vllm(_: Any, rows: int) -> int:
    return late_cut_operators(rows)[0]


LOOPS = {"The scheduler": in_the_scheduler, "`sift`": under_sift, "The vLLM plugin": in_vllm}


def main() -> None:
    torch.manual_seed(0)
    shape: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32, "head_dim": 8}
    shape |= {"num_key_value_heads": 8, "hidden_size": 64, "intermediate_size": 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, pad_token_id=0, **shape)).eval()
    lines = []
    for name, count in LOOPS.items():
        one, many = count(model, 1), count(model, ROWS)
        lines.append([name, f"{one:,}", f"{many:,}", f"{many / one:.2f}"])
    print(table(["Loop", "One row", f"{ROWS} rows", "Ratio"], lines))


if __name__ == "__main__":
    main()
