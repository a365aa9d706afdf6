"""Runs one job, given as JSON, and prints its figures as JSON."""

import json
import sys
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import peers
from benchmarks.in_process import QUESTION, prose
from benchmarks.plan import BASELINE, PEERS, SETTINGS, Job


@torch.no_grad()
def run(job: Job) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    question = tokenizer.encode(f"\n\n{QUESTION}")
    text = tokenizer.encode(prose(tokenizer, job.tokens), verbose=False)
    ids = torch.tensor([text[: job.tokens - len(question)] + question])
    if job.contender in PEERS:
        return peers.measure(model, ids, press=job.contender == "kvpress")
    from benchmarks import ours  # kvpress's environment has no kvsift.

    return ours.measure(model, ids, **SETTINGS[job.contender.removeprefix(BASELINE)])


if __name__ == "__main__":
    figures = run(Job(**json.loads(sys.argv[1])))
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    machine = {"threads": torch.get_num_threads(), "cpu": torch.backends.cpu.get_cpu_capability()}
    print(json.dumps(figures | versions | machine))
