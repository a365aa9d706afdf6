"""Replaying the shards, for each token's keys and values and `recital`'s scores of them."""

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
_SHARE_OF_CONTEXT = 3  # A text and its replay must both fit.


def collect(workers: Workers, shards: Sequence[Labelled], progress: Progress) -> None:
    """Shards that an earlier run finished are left as they are."""
    waiting = [own for own in shards if not intact(_path(own))]
    total = sum(own.shard.tokens for own in shards)
    done = total - sum(own.shard.tokens for own in waiting)
    progress("Replaying tokens", done, total)
    jobs = (([ids.tolist() for ids in own.shard.sequences()],) for own in waiting)
    for at, tensors in workers.map(label, jobs):
        write_tensors(_path(waiting[at]), tensors)
        done += waiting[at].shard.tokens
        progress("Replaying tokens", done, total)


def layer_count(shard: Labelled) -> int:
    with safetensors.safe_open(_path(shard), "pt") as file:
        return len(file.keys()) // 2


def layer_of(shards: Sequence[Labelled], layer: int) -> tuple[Tensor, Tensor]:
    """[heads, tokens, key and value] inputs and their [heads, tokens] scores."""
    parts = []
    for shard in shards:
        with safetensors.safe_open(_path(shard), "pt") as file:
            parts.append([file.get_tensor(f"{name}.{layer}") for name in ("inputs", "scores")])
    inputs, scores = (torch.cat(own, dim=1).float() for own in zip(*parts, strict=True))
    return inputs, scores


def label(loaded: Loaded, sequences: list[list[int]]) -> dict[str, Tensor]:
    found: dict[str, list[Tensor]] = defaultdict(list)

    class Noting(Recital):
        def score(self, layer: Layer) -> Tensor:
            scores, competes = super().score(layer), layer.candidates[0]
            for name, own in ("inputs", gate_inputs(layer).bfloat16()), ("scores", scores):
                found[f"{name}.{layer.index}"].append(own[:, competes].cpu())
            return scores

    policy, prompts = Policy.of(Noting(), _RECITAL.window + _RECITAL.sinks), loaded.prompts
    engine = loaded.model.engine(policy, must_cut=True)
    longest = engine.context.length and engine.context.length // _SHARE_OF_CONTEXT
    for ids in sequences:
        text = [token for token in ids[:longest] if token not in prompts.marker_ids]
        Scheduler(engine).prefill([Request(Prompt(prompts.opening + text))])
    tensors = {name: torch.cat(parts, dim=1) for name, parts in found.items()}
    if not all(own.isfinite().all() for own in tensors.values()):
        raise KvsiftError("The model's keys overflowed. Use --dtype bfloat16 or float32.")
    return tensors


def _path(shard: Labelled) -> Path:
    return shard.path("replay")
