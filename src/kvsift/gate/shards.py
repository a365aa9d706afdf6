"""Training data on disk: token sequences, each token's loss, and its hidden states."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from kvsift.gate.recipe import share_of
from kvsift.io.disk import write_whole

_HEADER = {"kvsift_shard": "1"}


def intact(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER.items() <= (file.metadata() or {}).items()
    except (OSError, SafetensorError):
        return False


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    write_whole(path, safetensors.torch.save(tensors, _HEADER | metadata))


@dataclass(frozen=True)
class Shard:
    """Token sequences in a file that is named by its content, so that runs can share it.

    A sequence's first token has no loss, and is left out of everything but `sequences`.
    """

    folder: Path
    name: str
    tokens: int

    def path(self, part: str | int, model: str = "") -> Path:
        return self.folder / ".".join(filter(None, [self.name, model, str(part), "safetensors"]))

    def sequences(self) -> list[Tensor]:
        stored = safetensors.torch.load_file(self.path("ids"))
        return list(stored["ids"].split(stored["lengths"].tolist()))

    def documents(self) -> list[int]:
        """Returns the number of the document that each sequence came from."""
        return safetensors.torch.load_file(self.path("ids"))["documents"].tolist()


@dataclass(frozen=True)
class Labelled:
    """A shard with one model's losses and hidden states. `model` is a digest of its weights."""

    shard: Shard
    model: str

    def path(self, part: str | int) -> Path:
        return self.shard.path(part, self.model)

    def lengths(self) -> list[int]:
        return [len(sequence) - 1 for sequence in self.shard.sequences()]

    def states(self, layer: int) -> Tensor:
        """Returns a layer's hidden states: [tokens, width], bfloat16."""
        return safetensors.torch.load_file(self.path(layer))["states"]

    def labels(self, tau: float) -> Tensor:
        """Returns [tokens], bool: whether each token's loss is in its sequence's top `tau`."""
        losses = safetensors.torch.load_file(self.path("losses"))["losses"]
        return top_of_each(losses.split(self.lengths()), tau)


def top_of_each(sequences: Iterable[Tensor], tau: float) -> Tensor:
    """Returns [tokens], bool: whether each score is in the top `tau` of its sequence."""
    ranks = [scores.argsort(descending=True, stable=True).argsort() for scores in sequences]
    return torch.cat([rank < share_of(len(rank), tau) for rank in ranks])
