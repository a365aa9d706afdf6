"""Fitting `hunch`'s gate, one layer at a time."""

import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.gate.eviction_labels import collect, layer_count, layer_of
from kvsift.gate.recipe import Recipe
from kvsift.gate.shards import Labelled
from kvsift.gate.splits import Split
from kvsift.identity.gate_search import adapter_of, compared
from kvsift.identity.model import Identity
from kvsift.probe.eviction_gate import LayerGate, candidates
from kvsift.workers.local import Loaded, Progress, Workers

_HIDDEN = 64
_BATCH_TOKENS = 256
_LEARNING_RATE = 5e-3
_FLOOR = 1e-5  # No budget keeps a lower score, so the fit spends nothing on telling those apart.
_SPREAD = 4  # Of the scores' logarithms. The network learns them at unit size.
SHARE = 1 / 8
"""Recall is of this top share of all heads' scores."""


def train_eviction_gate(
    workers: Workers,
    device: torch.device,
    splits: dict[str, Split],
    recipe: Recipe,
    progress: Progress,
    target: Path,
) -> tuple[list[LayerGate], dict[str, Any]]:
    """`target` is where the gate will be saved, so a gate that is there is not its rival."""
    model, (identity, adapter) = workers.describe(), workers.call(_identity_and_adapter)
    rivals = candidates(identity, adapter).rivals(target)
    train, test = (
        [Labelled(shard, model.weights[:12]) for shard in splits[name].shards]
        for name in ("train", "test")
    )
    collect(workers, train + test, progress)
    layers, rows = [], []
    for index in range(count := layer_count(train[0])):
        progress("Fitting layers", index, count)
        inputs, scores = (own.to(device) for own in layer_of(train, index))
        layers.append(_fit(inputs, (scores + _FLOOR).log(), recipe))
        by_head = (scores + _FLOOR).log().mean(dim=1, keepdim=True)
        inputs, scores = (own.to(device) for own in layer_of(test, index))
        by_rivals = (rival.layers[index].to(device)(inputs) for rival in rivals)
        rows.append([scores, layers[-1](inputs), by_head.expand_as(scores), *by_rivals])
    progress("Fitting layers", count, count)
    true, *guesses = (
        torch.cat([own.flatten() for own in kind]) for kind in zip(*rows, strict=True)
    )
    found, found_by_heads, *found_by_rivals = (_found(true, guessed) for guessed in guesses)
    records = [compared(found, *pair) for pair in zip(rivals, found_by_rivals, strict=True)]
    return layers, {
        "kvsift": version("kvsift"),
        "model": dataclasses.asdict(identity),
        "training": {"epochs": recipe.epochs, "seed": recipe.seed, "dtype": model.dtype},
        "data": {
            "tokens": {name: splits[name].tokens for name in ("train", "test")},
            "documents": {name: splits[name].documents for name in ("train", "test")},
        },
        "figures": {
            "recall": found.float().mean().item(),
            "heads_alone": found_by_heads.float().mean().item(),
            "chance": SHARE,
        },
        "comparison": {"adapter": adapter, "rivals": records},
    }


def _identity_and_adapter(loaded: Loaded) -> tuple[Identity, str | None]:
    return Identity.of_weights(loaded.model), adapter_of(loaded.model)


def _fit(inputs: Tensor, targets: Tensor, recipe: Recipe) -> LayerGate:
    """inputs is [heads, tokens, key and value], and targets [heads, tokens]."""
    (heads, tokens, width), draws = inputs.shape, torch.Generator().manual_seed(recipe.seed % 2**63)
    spread, mean = torch.std_mean(inputs, dim=1, keepdim=True, correction=0)
    spread = spread.clamp(min=spread.mean() / 100)
    inputs, targets = (inputs - mean) / spread, targets / _SPREAD
    start = [
        torch.randn(heads, width, _HIDDEN, generator=draws) / (2 * width**0.5),
        torch.zeros(heads, 1, _HIDDEN),
        torch.zeros(heads, _HIDDEN, 1),
        targets.mean(dim=1)[:, None, None],
    ]
    weights = [own.to(inputs.device).requires_grad_() for own in start]
    gate = LayerGate(torch.zeros_like(mean), *weights)
    batches = [
        batch
        for _ in range(recipe.epochs)
        for batch in torch.randperm(tokens, generator=draws).split(_BATCH_TOKENS)
    ]
    optimiser = torch.optim.AdamW(weights, weight_decay=0.05)
    for step, batch in enumerate(batches):
        share = (step + 1) / len(batches)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(10 * share, 1.01 - share)
        optimiser.zero_grad()
        F.mse_loss(gate(inputs[:, batch]), targets[:, batch]).backward()
        optimiser.step()
    first, first_bias, second, second_bias = (own.detach() for own in weights)
    first = (first / spread.mT).bfloat16().float()  # As its file holds it.
    return LayerGate(mean, first, first_bias, _SPREAD * second, _SPREAD * second_bias)


def _found(true: Tensor, guessed: Tensor) -> Tensor:
    """Returns which of the true top scores are among the guessed top ones."""
    count = max(1, int(SHARE * len(true)))
    return torch.isin(true.topk(count).indices, guessed.topk(count).indices)
