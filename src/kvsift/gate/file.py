"""Defines, saves, loads and finds PartRep's gate, which is one safetensors file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from kvsift.errors import KvsiftError
from kvsift.gate.recipe import KINDS, LONGEST_SEQUENCE
from kvsift.identity.gate_search import Candidates, TrainedGate, gates_in
from kvsift.identity.model import Identity
from kvsift.io import hub
from kvsift.io.disk import data_folder
from kvsift.io.tensor_file import Kind

GATE = Kind("gate", "kvsift_gate", format=1)
FILE_NAME = "gate.safetensors"
SHIPPED = Path(__file__).parent / "shipped"
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<file>[^@]+))?(?:@(?P<revision>.+))?")
_QUERY_WIDTH = 64


class GateNetwork(nn.Module):
    """Predicts from a token's hidden state whether its loss is high."""

    def __init__(self, width: int, kind: str, keys: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, _QUERY_WIDTH * (1 if kind == "linear" else 2), bias=False)
        self.second = self.mixer = None
        if kind != "linear":
            self.second = nn.Linear(2 * _QUERY_WIDTH, _QUERY_WIDTH, bias=False)
        if kind == "transformer":
            self.mixer = nn.TransformerEncoderLayer(
                _QUERY_WIDTH, 4, 4 * _QUERY_WIDTH, dropout=0, batch_first=True, norm_first=True
            )
        self.keys = nn.Parameter(torch.randn(keys, _QUERY_WIDTH))
        # The values bound the logit and Adam moves them little, so they start widely spread.
        self.values = nn.Parameter(torch.linspace(-6, 6, keys))

    def forward(self, states: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Maps [tokens, width] to [tokens] logits. `lengths` splits the tokens into sequences."""
        queries = self.first(states)
        if self.second is not None:
            queries = self.second(nn.functional.silu(queries))
        if self.mixer is not None:
            sequences = queries.split(lengths or LONGEST_SEQUENCE)
            queries = torch.cat([self.mixer(sequence[None])[0] for sequence in sequences])
        return (queries @ self.keys.T / _QUERY_WIDTH**0.5).softmax(dim=-1) @ self.values

    def flops(self, tokens: int) -> int:
        """Returns the FLOPs of scoring a sequence: matrix products, and the mixer's attention."""
        matrices = sum(weight.numel() for weight in self.parameters() if weight.ndim == 2)
        total = 2 * tokens * (matrices + len(self.values))
        if self.mixer is not None:
            blocks, rest = divmod(tokens, LONGEST_SEQUENCE)
            total += 4 * _QUERY_WIDTH * (blocks * LONGEST_SEQUENCE**2 + rest**2)
        return total


@dataclass(frozen=True)
class Gate(TrainedGate):
    layer: int
    network: GateNetwork

    def require_fits(self, model: Identity) -> None:
        if difference := self.model.difference(model):
            raise KvsiftError(
                f"The gate {self.source} is for {self.model.name}, not {model.name}: "
                f"it was trained on {difference}."
            )

    def logits(self, states: Tensor) -> Tensor:
        """Maps [tokens, width] hidden states to [tokens] logits."""
        with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
            return self.network.to(states.device)(states.float()).cpu()


def save(path: Path, network: GateNetwork, description: dict[str, Any]) -> None:
    GATE.write(path, description, network.state_dict())


def load(source: str | Path) -> Gate:
    """Loads a file, a folder that holds `gate.safetensors`, or `owner/repo[/file][@revision]`."""
    with GATE.reading(located(str(source)), source) as (description, tensors, checksum):
        model, layer = Identity(**description["model"]), description["layer"]
        if layer not in range(1, model.layers + 1) or description["kind"] not in KINDS:
            raise ValueError("its layer or its kind does not exist")
        with torch.device("meta"):
            network = GateNetwork(model.width, description["kind"], description["keys"])
        network.load_state_dict(tensors, assign=True)
        return Gate(str(source), description, model, checksum, layer, network.eval())


def located(source: str) -> Path:
    """Returns the gate's local path, downloading it from the Hub if need be."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= FILE_NAME
    if path.is_file():
        return path
    name = _HUB_NAME.fullmatch(source)
    if name is None or Path(source).exists() or name["repo"].endswith(".safetensors"):
        raise KvsiftError(f"Cannot load the gate {source}: there is no file {path}.")
    with hub.failing_as(f"Cannot load the gate {source}, which is not a file"):
        return Path(
            hf_hub_download(name["repo"], name["file"] or FILE_NAME, revision=name["revision"])
        )


def user_gate_folder() -> Path:
    return data_folder() / "gates"


def candidates(model: Identity, adapter: str | None) -> Candidates[Gate]:
    """Returns the gates that need not be named: those in the package, and the user's."""
    return Candidates(model, adapter, gates_in(SHIPPED, load), gates_in(user_gate_folder(), load))


def with_checksum(checksum: str) -> Gate | None:
    gates = [*gates_in(SHIPPED, load), *gates_in(user_gate_folder(), load)]
    return next((gate for gate in gates if gate.checksum == checksum), None)
