"""kvsift's default policy on a needle in real prose, since what it keeps depends on the text."""

from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.meters import PeakMemory
from benchmarks.ours import generate
from benchmarks.plan import BUDGET, NEW_TOKENS, Job
from kvsift.evaluate.tasks.haystack import Prose, sized
from kvsift.evaluate.tasks.needles import Needles
from kvsift.evaluate.tasks.source import Source
from kvsift.hf.footprint import Sizes, footprint
from kvsift.hf.prompts import Prompts
from kvsift.keep.mode import Mode
from kvsift.keep.policy import Policy

MODES: dict[str, dict[str, Any]] = {
    "needle-whole": {},
    "needle-chunked": {"chunk": 512},
    "needle-renumbered": {"renumber": True},
}
DEPTHS = (0.1, 0.5, 0.8)


def measure(model: Any, job: Job) -> dict[str, Any]:
    prompts, mode = Prompts(AutoTokenizer.from_pretrained(job.model)), MODES[job.contender]
    haystack, depth = Prose(" ".join(topics.values())), DEPTHS[job.round % len(DEPTHS)]
    build = partial(Needles().example, f"round {job.round}", haystack, depth=depth)
    length = job.tokens + build(0).max_new_tokens
    example = sized(Source(prompts=prompts, context=None), build, length, "needle")
    turn = example.turn(prompts)
    ids = torch.tensor([turn.encode(turn.text)], device=model.device)

    generate(model, ids[:, : BUDGET + 8], "auto", False, 2, **mode)  # Pays the costs of first use.
    memory = PeakMemory(model.device)
    figures, _, output = generate(model, ids, "auto", False, NEW_TOKENS, **mode)
    peak = memory.mib()

    sizes = Sizes.of(model.config, model.dtype, model.device)
    assert sizes is not None
    planned = footprint(sizes, Policy.of("auto", BUDGET, Mode(**mode)), ids.shape[1], NEW_TOKENS)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return figures | {
        "peak_mib": peak,
        "planned_mib": planned.peak / 2**20,
        "planned_share": (weights + planned.peak) / (weights + peak * 2**20),
        "found": int(example.answers[0] in prompts.decode(output[0, ids.shape[1] :].tolist())),
    }
