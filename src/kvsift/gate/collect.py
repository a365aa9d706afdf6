"""Runs the frozen model over the shards, and saves each token's loss and hidden states."""

import shutil
from collections.abc import Sequence

import torch
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.gate.shards import Labelled, intact, write_tensors
from kvsift.models.capture import CaptureSpec
from kvsift.workers.local import Loaded, Progress, Workers


def collect(
    workers: Workers, shards: Sequence[Labelled], layers: list[int], width: int, progress: Progress
) -> None:
    """Labels the shards, except for those that an earlier run finished."""
    missing = {shard: _missing(shard, layers) for shard in shards}
    needed = sum(2 * width * len(parts) * shard.shard.tokens for shard, parts in missing.items())
    folder = shards[0].shard.folder
    if needed > (free := shutil.disk_usage(folder).free):
        raise KvsiftError(
            f"The hidden states need {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Use fewer tokens or layers, or another --work folder."
        )
    total = sum(shard.shard.tokens for shard in shards)
    done = sum(shard.shard.tokens for shard in shards if not missing[shard])
    progress("Labelling tokens", done, total)
    waiting = list(filter(missing.get, shards))
    jobs = (
        (
            [ids.tolist() for ids in shard.shard.sequences()],
            CaptureSpec(layers=tuple(missing[shard]), losses=not intact(shard.path("losses"))),
        )
        for shard in waiting
    )
    for index, (states, losses) in workers.map(label, jobs):
        for layer, state in states.items():
            write_tensors(waiting[index].path(layer), {"states": state})
        if losses is not None:
            write_tensors(waiting[index].path("losses"), {"losses": losses})
        done += waiting[index].shard.tokens
        progress("Labelling tokens", done, total)


def _missing(shard: Labelled, layers: list[int]) -> list[int]:
    has_losses = intact(shard.path("losses"))
    return [layer for layer in layers if not (has_losses and intact(shard.path(layer)))]


def label(
    loaded: Loaded, sequences: list[list[int]], spec: CaptureSpec
) -> tuple[dict[int, Tensor], Tensor | None]:
    """Returns each layer's [tokens, width] states, and the [tokens] losses."""
    states: dict[int, list[Tensor]] = {layer: [] for layer in spec.layers}
    losses = []
    for ids in sequences:
        activations = loaded.model.activations(ids, spec)
        for layer, state in activations.states.items():
            # Some states overflow float16, so they are saved in bfloat16.
            states[layer].append(state[1:].to("cpu", torch.bfloat16))
        losses += [] if activations.losses is None else [activations.losses]
    whole = {layer: _finite(parts) for layer, parts in states.items()}
    return whole, _finite(losses) if losses else None


def _finite(parts: list[Tensor]) -> Tensor:
    whole = torch.cat(parts)
    if not whole.isfinite().all():
        raise KvsiftError("The model's states overflowed. Use --dtype bfloat16 or float32.")
    return whole
