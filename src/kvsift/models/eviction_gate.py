"""The gate of `hunch`: a small network for each KV head, its file, and finding a model's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.io.disk import data_folder
from kvsift.io.tensor_file import Kind
from kvsift.models.gate_search import first_that_fits, newest_first
from kvsift.models.identity import Identity
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running

EVICTION_GATE = Kind("gate of hunch", "kvsift_eviction_gate", format=1)


class LayerGate(NamedTuple):
    mean: Tensor  # [heads, 1, key and value]
    first: Tensor  # [heads, key and value, hidden]
    first_bias: Tensor  # [heads, 1, hidden]
    second: Tensor  # [heads, hidden, 1]
    second_bias: Tensor  # [heads, 1, 1]

    def __call__(self, inputs: Tensor) -> Tensor:
        """[heads, tokens, key and value] -> [heads, tokens]: the logarithm of each score."""
        hidden = F.silu(torch.baddbmm(self.first_bias, inputs - self.mean, self.first))
        return torch.baddbmm(self.second_bias, hidden, self.second)[..., 0]


@dataclass(frozen=True)
class EvictionGate:
    description: dict[str, Any]
    model: Identity
    layers: list[LayerGate]
    checksum: str


def own_gates() -> Path:
    return data_folder() / "eviction-gates"


def save(path: Path, layers: list[LayerGate], description: dict[str, Any]) -> None:
    tensors = {
        f"{name}.{index}": own.detach().bfloat16() if name == "first" else own.detach()
        for index, layer in enumerate(layers)
        for name, own in layer._asdict().items()
    }
    EVICTION_GATE.write(path, description | {"layers": len(layers)}, tensors)


def load(path: Path) -> EvictionGate:
    with EVICTION_GATE.reading(path, path) as (description, tensors, checksum):
        layers = [
            LayerGate(*(tensors[f"{name}.{index}"].float() for name in LayerGate._fields))
            for index in range(description["layers"])
        ]
        return EvictionGate(description, Identity(**description["model"]), layers, checksum)


def gate_for(runner: ModelRunner) -> EvictionGate:
    """The user's newest that fits."""
    with running(runner.model):
        derived = runner.refresh().derived
        if "eviction gate" not in derived:
            derived["eviction gate"] = _find(Identity.of_weights(runner.model))
    return derived["eviction gate"]


def layer_gate(runner: ModelRunner, layer: int, device: torch.device) -> LayerGate:
    layers = gate_for(runner).layers
    if layers[layer].first.device != device:
        layers[layer] = LayerGate(*(own.to(device) for own in layers[layer]))
    return layers[layer]


def _find(model: Identity) -> EvictionGate:
    if gate := first_that_fits(newest_first(own_gates()), load, model):
        return gate
    raise KvsiftError(
        f"hunch has no gate for {model.name}. Use recital, or train one: "
        "kvsift gate train CORPUS --model MODEL --for hunch"
    )
