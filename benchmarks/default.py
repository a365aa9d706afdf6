"""kvsift's default policy on real prose, since what it keeps depends on the text."""

from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.in_process import QUESTION, prose
from benchmarks.meters import PeakMemory
from benchmarks.ours import generate
from benchmarks.plan import BUDGET, NEW_TOKENS, Job
from kvsift.engine.memory_plan import Sizes, footprint
from kvsift.eviction.mode import Mode
from kvsift.eviction.policy import Policy
from kvsift.models.prompts import Prompts

MODES: dict[str, dict[str, Any]] = {
    "auto-whole": {},
    "auto-chunked": {"chunk": 768},
    "auto-finely-chunked": {"chunk": 512},
    "auto-renumbered": {"renumber": True},
}


def measure(model: Any, job: Job) -> dict[str, Any]:
    tokenizer, mode = AutoTokenizer.from_pretrained(job.model), MODES[job.contender]
    prompts = Prompts(tokenizer)
    text = prose(tokenizer, job.tokens - len(prompts.question(".", QUESTION)))
    ids = torch.tensor([prompts.question(text, QUESTION)], device=model.device)

    generate(model, ids[:, : BUDGET + 8], "auto", False, 2, **mode)  # Pays the costs of first use.
    memory = PeakMemory(model.device)
    figures = generate(model, ids, "auto", False, NEW_TOKENS, **mode)[0]
    peak = memory.mib()

    sizes = Sizes.of(model.config, model.dtype, model.device)
    assert sizes is not None
    planned = footprint(sizes, Policy.of("auto", BUDGET, Mode(**mode)), ids.shape[1], NEW_TOKENS)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return figures | {
        "peak_mib": peak,
        "planned_mib": planned.peak / 2**20,
        "planned_share": (weights + planned.peak) / (weights + peak * 2**20),
        "prompt_tokens": ids.shape[1],
    }
