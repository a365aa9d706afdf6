"""Training data on disk: some sequences, each token's loss, and its state at each layer."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from kvsift.gate.share import share_of
from kvsift.io.disk import write_whole

_HEADER = {"kvsift_shard": "1"}


def intact(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return _HEADER.items() <= (file.metadata() or {}).items()
    except (OSError, SafetensorError):
        return False


def write_tensors(path: Path, tensors: dict[str, Tensor], **notes: str) -> None:
    write_whole(path, safetensors.torch.save(tensors, _HEADER | notes))


@dataclass(frozen=True)
class Shard:
    """Its files are named by their content, so any run that needs the same tokens finds them.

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
        """The number of the document that each sequence came from."""
        return safetensors.torch.load_file(self.path("ids"))["documents"].tolist()


@dataclass(frozen=True)
class Labelled:
    """A shard, as one model read it."""

    shard: Shard
    model: str

    def path(self, part: str | int) -> Path:
        return self.shard.path(part, self.model)

    def lengths(self) -> list[int]:
        return [len(sequence) - 1 for sequence in self.shard.sequences()]

    def states(self, layer: int) -> Tensor:
        """[tokens, width], bfloat16"""
        return safetensors.torch.load_file(self.path(layer))["states"]

    def labels(self, tau: float) -> Tensor:
        """[tokens], bool"""
        losses = safetensors.torch.load_file(self.path("losses"))["losses"]
        return top_of_each(losses.split(self.lengths()), tau)


def top_of_each(sequences: Iterable[Tensor], tau: float) -> Tensor:
    """Scores -> [tokens], bool: which are in the top tau of their own sequence."""
    ranks = [scores.argsort(descending=True, stable=True).argsort() for scores in sequences]
    return torch.cat([rank < share_of(len(rank), tau) for rank in ranks])
