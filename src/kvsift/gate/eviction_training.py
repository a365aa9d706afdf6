"""Trains the gate of `hunch`, one layer at a time."""

from typing import Any

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.gate.collect import collect_replays
from kvsift.gate.recipe import Recipe
from kvsift.gate.shards import Shard
from kvsift.gate.training import Training
from kvsift.identity.gate_search import compared
from kvsift.identity.model import Identity
from kvsift.probe.eviction_gate import LayerGate, candidates
from kvsift.workers.local import Loaded

_HIDDEN = 64
_BATCH_TOKENS = 256
_LEARNING_RATE = 5e-3
_FLOOR = 1e-5  # No budget keeps a lower score, so the gate need not tell those apart.
_TARGET_SCALE = 4  # Log scores are divided by this, so that the targets have about unit scale.
_TOP_SHARE = 1 / 8
"""Recall is measured on this share of the highest scores, over all heads together."""


def train_eviction_gate(training: Training) -> tuple[list[LayerGate], dict[str, Any]]:
    """Returns the trained gate and its description."""
    device, progress, model = training.device, training.progress, training.workers.call(_identity)
    rivals = candidates(model, training.adapter).rivals(training.target)
    train, test = training.shards("train"), training.shards("test")
    collect_replays(training.workers, train + test, progress)
    layers, rows = [], []
    with safetensors.safe_open(train[0].path("replay"), "pt") as file:
        count = len(file.keys()) // 2  # Each layer has its inputs and its scores.
    for index in range(count):
        progress("Fitting layers", index, count)
        inputs, scores = _layer_of(train, index, device)
        layers.append(_fit(inputs, (scores + _FLOOR).log(), training.recipe))
        head_means = (scores + _FLOOR).log().mean(dim=1, keepdim=True)
        inputs, scores = _layer_of(test, index, device)
        by_rivals = (rival.layers[index].to(device)(inputs) for rival in rivals)
        rows.append([scores, layers[-1](inputs), head_means.expand_as(scores), *by_rivals])
    progress("Fitting layers", count, count)
    true, *predictions = (
        torch.cat([scores.flatten() for scores in column]) for column in zip(*rows, strict=True)
    )
    found, found_by_heads, *found_by_rivals = (_hits(true, predicted) for predicted in predictions)
    records = [compared(found, *pair) for pair in zip(rivals, found_by_rivals, strict=True)]
    return layers, training.description(model, "train", "test") | {
        "figures": {
            "recall": found.float().mean().item(),
            "heads_alone": found_by_heads.float().mean().item(),
            "chance": _TOP_SHARE,
        },
        "comparison": {"adapter": training.adapter, "rivals": records},
    }


def _identity(loaded: Loaded) -> Identity:
    return loaded.model.identity(with_tokenizer=False)


def _layer_of(shards: list[Shard], layer: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns one layer's [heads, tokens, key and value] inputs and [heads, tokens] scores."""
    parts = []
    for shard in shards:
        with safetensors.safe_open(shard.path("replay"), "pt") as file:
            parts.append([file.get_tensor(f"{name}.{layer}") for name in ("inputs", "scores")])
    inputs, scores = (torch.cat(tensors, dim=1).float() for tensors in zip(*parts, strict=True))
    return inputs.to(device), scores.to(device)


def _fit(inputs: Tensor, targets: Tensor, recipe: Recipe) -> LayerGate:
    """Fits one layer's gate to inputs [heads, tokens, key + value dim], targets [heads, tokens]."""
    heads, tokens, width = inputs.shape
    rng = torch.Generator().manual_seed(recipe.seed % 2**63)
    std, mean = torch.std_mean(inputs, dim=1, keepdim=True, correction=0)
    std = std.clamp(min=std.mean() / 100)
    inputs, targets = (inputs - mean) / std, targets / _TARGET_SCALE
    initial = [
        torch.randn(heads, width, _HIDDEN, generator=rng) / (2 * width**0.5),
        torch.zeros(heads, 1, _HIDDEN),
        torch.zeros(heads, _HIDDEN, 1),
        targets.mean(dim=1)[:, None, None],
    ]
    weights = [weight.to(inputs.device).requires_grad_() for weight in initial]
    gate = LayerGate(torch.zeros_like(mean), *weights)
    batches = [
        batch
        for _ in range(recipe.epochs)
        for batch in torch.randperm(tokens, generator=rng).split(_BATCH_TOKENS)
    ]
    optimiser = torch.optim.AdamW(weights, weight_decay=0.05)
    for step, batch in enumerate(batches):
        elapsed = (step + 1) / len(batches)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(10 * elapsed, 1.01 - elapsed)
        optimiser.zero_grad()
        F.mse_loss(gate(inputs[:, batch]), targets[:, batch]).backward()
        optimiser.step()
    first, first_bias, second, second_bias = (weight.detach() for weight in weights)
    first = (first / std.mT).bfloat16().float()  # Round as the saved file will.
    return LayerGate(mean, first, first_bias, _TARGET_SCALE * second, _TARGET_SCALE * second_bias)


def _hits(true: Tensor, predicted: Tensor) -> Tensor:
    """Returns which of the true top scores are among the predicted top ones."""
    count = max(1, int(_TOP_SHARE * len(true)))
    return torch.isin(true.topk(count).indices, predicted.topk(count).indices)
