"""Trains and measures PartRep's gate. The gate of `hunch` uses `Training` too."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvsift.gate.collect import collect
from kvsift.gate.file import GateNetwork, candidates
from kvsift.gate.fit import Fit
from kvsift.gate.recall import Recall, by_gate, by_rarity, chance
from kvsift.gate.recipe import DEFAULT_TAU, Recipe
from kvsift.gate.shards import Shard, Split
from kvsift.identity.gate_search import compared
from kvsift.identity.model import Identity
from kvsift.workers.local import Loaded, Progress, Workers

_CURVE_DIVISORS = (8, 4, 2)


@dataclass
class Training:
    """Holds what either gate's training needs. `workers` label tokens; the fit runs on `device`."""

    workers: Workers
    device: torch.device
    splits: dict[str, Split]
    recipe: Recipe
    progress: Progress
    target: Path
    """Where the gate will be saved, replacing any that is there."""

    def __post_init__(self) -> None:
        self.model, self.adapter = self.workers.describe(), self.workers.call(_adapter)

    def shards(self, split: str) -> list[Shard]:
        digest = self.model.weights[:12]
        return [replace(shard, model=digest) for shard in self.splits[split].shards]

    def description(self, model: Identity, *splits: str, **design: Any) -> dict[str, Any]:
        """Returns the metadata that both kinds of gate save, with the sizes of `splits`."""
        recipe = self.recipe
        return {
            "kvsift": version("kvsift"),
            "model": asdict(model),
            **design,
            "training": {
                "tokens": recipe.tokens,
                "epochs": recipe.epochs,
                "seed": recipe.seed,
                "dtype": self.model.dtype,
            },
            "data": {
                "tokens": {name: self.splits[name].tokens for name in splits},
                "documents": {name: self.splits[name].documents for name in splits},
            },
        }


def train_partrep_gate(
    training: Training, layers: list[int], curve: bool
) -> tuple[GateNetwork, dict[str, Any]]:
    """Trains a gate on each of `layers`, and returns the best one with its description.

    The best has the highest validation recall. With `curve`, smaller amounts of data are tried
    too, for a learning curve.
    """
    model, recipe, tau = training.model.identity, training.recipe, training.recipe.tau
    train, validation, test = map(training.shards, ("train", "validation", "test"))
    collect(training.workers, train + validation + test, layers, model.width, training.progress)

    def fitted(shards: list[Shard], layer: int) -> tuple[GateNetwork, dict[str, Any]]:
        tokens = sum(shard.tokens for shard in shards)
        fit = Fit(shards, validation, layer, recipe, training.device)
        network = fit.run(f"Epochs on layer {layer}, {tokens:,} tokens", training.progress)
        return network, {
            "layer": layer,
            "tokens": tokens,
            "best_epoch": fit.status.best_epoch,
            "validation_recall": Recall(validation, by_gate(network, layer), tau).value,
        }

    sweep = [fitted(train, layer) for layer in layers]
    network, best = max(sweep, key=lambda result: result[1]["validation_recall"])
    sizes = sorted({len(train) // divisor for divisor in _CURVE_DIVISORS} - {0})
    smaller = [fitted(train[:size], best["layer"])[1] for size in sizes if curve]
    recall = Recall(test, by_gate(network, best["layer"]), tau)
    design = {"layer": best["layer"], "tau": tau, "kind": recipe.kind, "keys": recipe.keys}
    return network, training.description(model, *training.splits, **design) | {
        "figures": {
            "recall": recall.value,
            "recall_interval": recall.interval(),
            "chance": chance(test, tau),
            "frequency_table": Recall(test, by_rarity(train), tau).value,
            "fits": [*smaller, *(figures for _, figures in sweep)],
        },
        "comparison": _comparison(training, network, best["layer"]),
    }


def _comparison(training: Training, network: GateNetwork, layer: int) -> dict[str, Any]:
    """Compares this gate, on its test tokens, with the gates that it could displace."""
    model, test = training.model.identity, training.shards("test")
    rivals = candidates(model, training.adapter).rivals(training.target)
    if unlabelled := sorted({rival.layer for rival in rivals} - {layer}):
        collect(training.workers, test, unlabelled, model.width, training.progress)

    def found_by(network: GateNetwork, layer: int) -> torch.Tensor:
        # The default gate is used at the default tau, whatever tau it was trained for.
        return Recall(test, by_gate(network, layer), DEFAULT_TAU).found

    found = found_by(network, layer)
    records = [compared(found, gate, found_by(gate.network, gate.layer)) for gate in rivals]
    return {"adapter": training.adapter, "rivals": records}


def _adapter(loaded: Loaded) -> str | None:
    return loaded.model.adapter
