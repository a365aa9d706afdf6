"""Runs the frozen model over the shards, and saves the labels that a gate is trained on."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Layer, gate_inputs
from kvsift.eviction.scorers import Recital
from kvsift.gate.shards import Shard, intact, write_tensors
from kvsift.models.capture import CaptureSpec
from kvsift.workers.local import Loaded, Progress, Workers

_RECITAL = Recital()
_CONTEXT_DIVISOR = 3  # A text and its replay must both fit the context.

Labels = dict[str | int, dict[str, Tensor]]
"""The tensors to save in each part of a shard."""


def collect(
    workers: Workers, shards: Sequence[Shard], layers: list[int], width: int, progress: Progress
) -> None:
    """Saves each token's loss and hidden states for PartRep, unless an earlier run did."""
    specs = {shard: _missing(shard, layers) for shard in shards}
    needed = sum(2 * width * len(spec.layers) * shard.tokens for shard, spec in specs.items())
    folder = shards[0].folder
    if needed > (free := shutil.disk_usage(folder).free):
        raise KvsiftError(
            f"The hidden states need {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Use fewer tokens or layers, or another --work folder."
        )
    waiting = [shard for shard in shards if specs[shard].layers]
    results = workers.map(label, ((shard.sequences(), specs[shard]) for shard in waiting))
    _save(results, shards, waiting, partial(progress, "Labelling tokens"))


def collect_replays(workers: Workers, shards: Sequence[Shard], progress: Progress) -> None:
    """Saves each token's key, value and `recital` score for `hunch`, unless an earlier run did."""
    waiting = [shard for shard in shards if not intact(shard.path("replay"))]
    results = workers.map(replay, ((shard.sequences(),) for shard in waiting))
    _save(results, shards, waiting, partial(progress, "Replaying tokens"))


def _save(
    results: Iterable[tuple[int, Labels]],
    shards: Sequence[Shard],
    waiting: list[Shard],
    progress: Callable[[int, int], None],
) -> None:
    total = sum(shard.tokens for shard in shards)
    done = total - sum(shard.tokens for shard in waiting)
    progress(done, total)
    for index, labels in results:
        for part, tensors in labels.items():
            write_tensors(waiting[index].path(part), tensors)
        done += waiting[index].tokens
        progress(done, total)


def _missing(shard: Shard, layers: list[int]) -> CaptureSpec:
    has_losses = intact(shard.path("losses"))
    missing = tuple(layer for layer in layers if not (has_losses and intact(shard.path(layer))))
    return CaptureSpec(layers=missing, losses=not has_losses)


def label(loaded: Loaded, sequences: list[list[int]], spec: CaptureSpec) -> Labels:
    """Returns each layer's [tokens, width] states, and the [tokens] losses."""
    states: dict[int, list[Tensor]] = {layer: [] for layer in spec.layers}
    losses = []
    for ids in sequences:
        activations = loaded.model.activations(ids, spec)
        for layer, state in activations.states.items():
            # Some states overflow float16, so they are saved in bfloat16.
            states[layer].append(state[1:].to("cpu", torch.bfloat16))
        losses += [] if activations.losses is None else [activations.losses]
    labels: Labels = {layer: {"states": _joined(parts)} for layer, parts in states.items()}
    if losses:
        labels["losses"] = {"losses": _joined(losses)}
    return labels


def replay(loaded: Loaded, sequences: list[list[int]]) -> Labels:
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
    return {"replay": {name: _joined(parts, 1, "keys") for name, parts in recorded.items()}}


def _joined(parts: list[Tensor], dim: int = 0, what: str = "states") -> Tensor:
    if not (whole := torch.cat(parts, dim)).isfinite().all():
        raise KvsiftError(f"The model's {what} overflowed. Use --dtype bfloat16 or float32.")
    return whole
