"""Replays the shards, and saves each token's keys and values with its `recital` scores."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Layer, gate_inputs
from kvsift.eviction.scorers import Recital
from kvsift.gate.shards import Labelled, intact, write_tensors
from kvsift.workers.local import Loaded, Progress, Workers

_RECITAL = Recital()
_CONTEXT_DIVISOR = 3  # A text and its replay must both fit the context.


def collect(workers: Workers, shards: Sequence[Labelled], progress: Progress) -> None:
    """Labels the shards, except for those that an earlier run finished."""
    waiting = [shard for shard in shards if not intact(_path(shard))]
    total = sum(shard.shard.tokens for shard in shards)
    done = total - sum(shard.shard.tokens for shard in waiting)
    progress("Replaying tokens", done, total)
    jobs = (([ids.tolist() for ids in shard.shard.sequences()],) for shard in waiting)
    for index, tensors in workers.map(label, jobs):
        write_tensors(_path(waiting[index]), tensors)
        done += waiting[index].shard.tokens
        progress("Replaying tokens", done, total)


def layer_count(shard: Labelled) -> int:
    with safetensors.safe_open(_path(shard), "pt") as file:
        return len(file.keys()) // 2


def layer_of(shards: Sequence[Labelled], layer: int) -> tuple[Tensor, Tensor]:
    """Returns one layer's [heads, tokens, key and value] inputs and [heads, tokens] scores."""
    parts = []
    for shard in shards:
        with safetensors.safe_open(_path(shard), "pt") as file:
            parts.append([file.get_tensor(f"{name}.{layer}") for name in ("inputs", "scores")])
    inputs, scores = (torch.cat(tensors, dim=1).float() for tensors in zip(*parts, strict=True))
    return inputs, scores


def label(loaded: Loaded, sequences: list[list[int]]) -> dict[str, Tensor]:
    recorded: dict[str, list[Tensor]] = defaultdict(list)

    class Recording(Recital):
        def score(self, layer: Layer) -> Tensor:
            scores, is_candidate = super().score(layer), layer.candidates[0]
            for name, tensor in ("inputs", gate_inputs(layer).bfloat16()), ("scores", scores):
                recorded[f"{name}.{layer.index}"].append(tensor[:, is_candidate].cpu())
            return scores

    policy, prompts = Policy.of(Recording(), _RECITAL.window + _RECITAL.sinks), loaded.model.prompts
    engine = loaded.model.engine(policy, must_cut=True)
    longest = engine.context.length and engine.context.length // _CONTEXT_DIVISOR
    for ids in sequences:
        text = [token for token in ids[:longest] if token not in prompts.marker_ids]
        Scheduler(engine).prefill([Request(Prompt(prompts.opening + text))])
    tensors = {name: torch.cat(parts, dim=1) for name, parts in recorded.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise KvsiftError("The model's keys overflowed. Use --dtype bfloat16 or float32.")
    return tensors


def _path(shard: Labelled) -> Path:
    return shard.path("replay")
