"""Runs one job, given as JSON, and prints its figures as JSON."""

import json
import sys
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.plan import RANDOM_8B, Job

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def load(job: Job) -> Any:
    dtype = getattr(torch, job.dtype)
    if job.memory_cap_gb is not None:
        total = torch.cuda.get_device_properties(job.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, job.memory_cap_gb * 1e9 / total))
    if job.model != RANDOM_8B:
        model: Any = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype)
        return model.to(job.device)
    with torch.device(job.device):
        config = AutoConfig.for_model("llama", **LLAMA_8B)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def run(job: Job) -> dict[str, Any]:
    torch.manual_seed(0)
    model = load(job)
    # A dense model's speed does not depend on what the tokens say.
    shape, generator = (job.batch, job.tokens), torch.Generator().manual_seed(job.round)
    ids = torch.randint(20, model.config.vocab_size, shape, generator=generator).to(job.device)
    maker, _, variant = job.contender.partition("-")
    if maker in ("stock", "kvpress"):
        from benchmarks import peers

        return peers.measure(model, ids, press=maker == "kvpress", compile=not variant)
    from benchmarks import default, ours

    if maker == "auto":
        return default.measure(model, job)
    if job.contender.startswith("warm-up"):
        return ours.warm_up(model, ids, job.contender == "warm-up-cached" and job.round == 0)
    policy = "h2o" if job.contender == "kvsift-h2o" else "graphkv:snapkv"
    return ours.measure(model, ids, policy, compile=job.contender == "kvsift-compiled")


if __name__ == "__main__":
    try:
        figures = run(Job(**json.loads(sys.argv[1])))
    except torch.OutOfMemoryError:
        figures = {"failure": "out of memory"}
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    machine = {"threads": torch.get_num_threads(), "cpu": torch.backends.cpu.get_cpu_capability()}
    print(json.dumps(figures | versions | machine))
