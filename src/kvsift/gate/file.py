"""Saves and loads PartRep's gate as one safetensors file, with its description in the header."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.gate.network import GateNetwork
from kvsift.gate.recipe import KINDS
from kvsift.identity.model import Identity
from kvsift.io import hub
from kvsift.io.tensor_file import Kind

GATE = Kind("gate", "kvsift_gate", format=1)
FILE_NAME = "gate.safetensors"
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?:/(?P<file>[^@]+))?(?:@(?P<revision>.+))?")


@dataclass(frozen=True)
class Gate:
    source: str
    """The path or Hub name, for messages."""
    description: dict[str, Any]
    model: Identity
    layer: int
    network: GateNetwork
    checksum: str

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
        return Gate(str(source), description, model, layer, network.eval(), checksum)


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
