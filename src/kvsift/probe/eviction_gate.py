"""Defines, saves, loads and finds the gate of `hunch`, a small network for each KV head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.identity.gate_search import Candidates, TrainedGate, adapter_digest, gates_in
from kvsift.identity.model import Identity
from kvsift.io.disk import data_folder
from kvsift.io.tensor_file import Kind
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running

EVICTION_GATE = Kind("gate of hunch", "kvsift_eviction_gate", format=1)


class LayerGate(NamedTuple):
    mean: Tensor  # [heads, 1, key dim + value dim]
    first: Tensor  # [heads, key dim + value dim, hidden]
    first_bias: Tensor  # [heads, 1, hidden]
    second: Tensor  # [heads, hidden, 1]
    second_bias: Tensor  # [heads, 1, 1]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Maps [heads, tokens, key dim + value dim] to [heads, tokens] log scores."""
        hidden = F.silu(torch.baddbmm(self.first_bias, inputs - self.mean, self.first))
        return torch.baddbmm(self.second_bias, hidden, self.second)[..., 0]

    def to(self, device: torch.device) -> "LayerGate":
        return LayerGate(*(weight.to(device) for weight in self))


@dataclass(frozen=True)
class EvictionGate(TrainedGate):
    layers: list[LayerGate]


def user_gate_folder() -> Path:
    return data_folder() / "eviction-gates"


def save(path: Path, layers: list[LayerGate], description: dict[str, Any]) -> None:
    tensors = {
        f"{name}.{index}": weight.detach().bfloat16() if name == "first" else weight.detach()
        for index, layer in enumerate(layers)
        for name, weight in layer._asdict().items()
    }
    EVICTION_GATE.write(path, description | {"layers": len(layers)}, tensors)


def load(path: Path) -> EvictionGate:
    with EVICTION_GATE.reading(path, path) as (description, tensors, checksum):
        layers = [
            LayerGate(*(tensors[f"{name}.{index}"].float() for name in LayerGate._fields))
            for index in range(description["layers"])
        ]
        model = Identity(**description["model"])
        return EvictionGate(str(path), description, model, checksum, layers)


def candidates(model: Identity, adapter: str | None) -> Candidates[EvictionGate]:
    return Candidates(model, adapter, [], gates_in(user_gate_folder(), load))


def gate_for(runner: ModelRunner) -> EvictionGate:
    """Returns the best of the user's gates for the runner's model, or raises if there is none."""
    with running(runner.model):
        derived = runner.refresh().derived
        if "eviction gate" not in derived:
            model = Identity.of(runner.model.config, None, runner.model)
            if not (gate := candidates(model, adapter_digest(runner.model)).choose()):
                raise KvsiftError(
                    f"hunch has no gate for {model.name}. Use recital, or train one: "
                    "kvsift gate train CORPUS --model MODEL --for hunch"
                )
            derived["eviction gate"] = gate
    return derived["eviction gate"]


def layer_gate(runner: ModelRunner, layer: int, device: torch.device) -> LayerGate:
    layers = gate_for(runner).layers
    if layers[layer].first.device != device:
        layers[layer] = layers[layer].to(device)
    return layers[layer]
