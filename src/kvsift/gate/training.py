"""Trains PartRep's gate on a split corpus, and measures it."""

import dataclasses
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from kvsift.gate import registry
from kvsift.gate.collect import collect
from kvsift.gate.fit import Fit
from kvsift.gate.network import GateNetwork
from kvsift.gate.recall import Recall, by_gate, by_rarity, chance
from kvsift.gate.recipe import DEFAULT_TAU, Recipe
from kvsift.gate.shards import Labelled
from kvsift.gate.splits import Split
from kvsift.identity.gate_search import compared
from kvsift.workers.local import Loaded, Progress, Workers

_CURVE_DIVISORS = (8, 4, 2)


class Training:
    def __init__(
        self,
        workers: Workers,
        device: torch.device,
        splits: dict[str, Split],
        recipe: Recipe,
        progress: Progress,
    ) -> None:
        """The workers label the tokens, and the gate is fitted on `device`."""
        self._workers, self._device, self._splits = workers, device, splits
        self._recipe, self._progress = recipe, progress
        self._model = workers.describe()
        self._shards = {
            name: [Labelled(shard, self._model.weights[:12]) for shard in split.shards]
            for name, split in splits.items()
        }

    def run(
        self, layers: list[int], curve: bool, target: Path
    ) -> tuple[GateNetwork, dict[str, Any]]:
        """Trains a gate on each of `layers`, and returns the best one with its description.

        The best has the highest validation recall. It will replace any gate at `target`. With
        `curve`, smaller amounts of data are tried too, for a learning curve.
        """
        all_shards = [shard for shards in self._shards.values() for shard in shards]
        collect(self._workers, all_shards, layers, self._model.identity.width, self._progress)

        train, test, tau = self._shards["train"], self._shards["test"], self._recipe.tau
        sweep = [self._fit(train, layer) for layer in layers]
        network, best = max(sweep, key=lambda fitted: fitted[1]["validation_recall"])
        sizes = sorted({len(train) // divisor for divisor in _CURVE_DIVISORS} - {0})
        smaller = [self._fit(train[:size], best["layer"])[1] for size in sizes if curve]
        recall = Recall(test, by_gate(network, best["layer"]), tau)
        return network, {
            "kvsift": version("kvsift"),
            "model": dataclasses.asdict(self._model.identity),
            "layer": best["layer"],
            "tau": tau,
            "kind": self._recipe.kind,
            "keys": self._recipe.keys,
            **describe_training(self._recipe, self._model.dtype, self._splits),
            "figures": {
                "recall": recall.value,
                "recall_interval": recall.interval(),
                "chance": chance(test, tau),
                "frequency_table": Recall(test, by_rarity(train), tau).value,
                "fits": [*smaller, *(figures for _, figures in sweep)],
            },
            "comparison": self._compare(network, best["layer"], target),
        }

    def _compare(self, network: GateNetwork, layer: int, target: Path) -> dict[str, Any]:
        """Scores the gates that this one could displace on its own test tokens."""
        model, test = self._model.identity, self._shards["test"]
        adapter = self._workers.call(_adapter)
        rivals = registry.candidates(model, adapter).rivals(target)
        if unlabelled := sorted({rival.layer for rival in rivals} - {layer}):
            collect(self._workers, test, unlabelled, model.width, self._progress)

        def found_by(network: GateNetwork, layer: int) -> torch.Tensor:
            # The default gate is used at the default tau, whatever tau it was trained for.
            return Recall(test, by_gate(network, layer), DEFAULT_TAU).found

        found = found_by(network, layer)
        records = [compared(found, gate, found_by(gate.network, gate.layer)) for gate in rivals]
        return {"adapter": adapter, "rivals": records}

    def _fit(self, train: list[Labelled], layer: int) -> tuple[GateNetwork, dict[str, Any]]:
        validation, tokens = self._shards["validation"], sum(s.shard.tokens for s in train)
        fit = Fit(train, validation, layer, self._recipe, self._device)
        network = fit.run(f"Epochs on layer {layer}, {tokens:,} tokens", self._progress)
        recall = Recall(validation, by_gate(network, layer), self._recipe.tau)
        return network, {
            "layer": layer,
            "tokens": tokens,
            "best_epoch": fit.status.best_epoch,
            "validation_recall": recall.value,
        }


def describe_training(recipe: Recipe, dtype: str, splits: dict[str, Split]) -> dict[str, Any]:
    tokens = {name: split.tokens for name, split in splits.items()}
    documents = {name: split.documents for name, split in splits.items()}
    return {
        "training": {"epochs": recipe.epochs, "seed": recipe.seed, "dtype": dtype},
        "data": {"tokens": tokens, "documents": documents},
    }


def _adapter(loaded: Loaded) -> str | None:
    return loaded.model.adapter
