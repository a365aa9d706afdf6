"""The training loop of PartRep's gate, which holds a few shards in memory at a time."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.gate.file import GateNetwork
from kvsift.gate.recipe import BATCH_TOKENS, LEARNING_RATE, PATIENCE, Recipe
from kvsift.gate.shards import Shard, intact, write_tensors
from kvsift.workers.local import Progress

_SHUFFLED_SHARDS = 8

Batches = Iterator[tuple[Tensor, Tensor, list[int] | None]]
"""Batches of [tokens, width] states, [tokens] labels, and sequence lengths unless shuffled."""


@dataclass
class _Status:
    epochs: int = 0
    best_epoch: int = 0
    best_loss: float = math.inf


class Fit:
    """One training run. It saves a checkpoint after each epoch, and resumes to the same result."""

    def __init__(
        self,
        train: Sequence[Shard],
        validation: Sequence[Shard],
        layer: int,
        recipe: Recipe,
        device: torch.device,
    ) -> None:
        self._train, self._validation = train, validation
        self._layer, self._recipe, self._device = layer, recipe, device
        data = [[(s.name, s.model) for s in split] for split in (train, validation)]
        name = hashlib.sha256(f"{data} {layer} {recipe}".encode()).hexdigest()[:16]
        self._checkpoint = train[0].folder / f"{name}.fit.safetensors"
        self.status = _Status()
        # A few hidden dimensions are hundreds of times the rest, but Adam steps all weights alike.
        # Training therefore normalises each, and folds the scale into the first matrix afterwards.
        rms = train[0].states(layer).float().square().mean(dim=0).sqrt()
        self._scale = (1 / rms.clamp_min(rms[rms > 0].median() / 100)).to(device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed % 2**63)
            self._network = GateNetwork(len(rms), recipe.kind, recipe.keys).to(device)
        self._optimiser = torch.optim.Adam(self._network.parameters(), LEARNING_RATE)
        self._best: dict[str, Tensor] = {}

    def run(self, label: str, progress: Progress) -> GateNetwork:
        """Returns the network of the epoch with the least validation loss."""
        if intact(self._checkpoint):
            self._restore()
        status, epochs = self.status, self._recipe.epochs
        while status.epochs < min(epochs, status.best_epoch + PATIENCE):
            progress(label, status.epochs, epochs)
            self._epoch(status.epochs)
            status.epochs += 1
            if (loss := self._validation_loss()) < status.best_loss:
                status.best_epoch, status.best_loss = status.epochs, loss
                self._best = {k: v.clone() for k, v in self._network.state_dict().items()}
            self._save()
        progress(label, status.epochs, status.epochs)
        self._network.load_state_dict(self._best)
        self._network.first.weight.data *= self._scale
        return self._network.eval()

    def _epoch(self, epoch: int) -> None:
        for group in self._optimiser.param_groups:
            group["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * epoch / self._recipe.epochs)) / 2
        shuffle = torch.Generator().manual_seed((self._recipe.seed * 1000 + epoch) % 2**63)
        shards = [self._train[i] for i in torch.randperm(len(self._train), generator=shuffle)]
        in_order = self._recipe.kind == "transformer"
        for batch in self._by_sequence(shards) if in_order else self._by_token(shards, shuffle):
            self._optimiser.zero_grad()
            self._loss(*batch).backward()
            self._optimiser.step()

    def _loss(self, states: Tensor, labels: Tensor, lengths: list[int] | None) -> Tensor:
        logits = self._network(states.to(self._device) * self._scale, lengths)
        weight = logits.new_tensor((1 - self._recipe.tau) / self._recipe.tau)
        return F.binary_cross_entropy_with_logits(logits, labels.to(logits), pos_weight=weight)

    @torch.no_grad()
    def _validation_loss(self) -> float:
        total = sum(self._loss(*b).item() * len(b[0]) for b in self._by_sequence(self._validation))
        return total / sum(shard.tokens for shard in self._validation)

    def _by_token(self, shards: Sequence[Shard], shuffle: torch.Generator) -> Batches:
        left_over: list[tuple[Tensor, Tensor]] = []
        for start in range(0, len(shards), _SHUFFLED_SHARDS):
            group = shards[start : start + _SHUFFLED_SHARDS]
            pairs = left_over + [(s.states(self._layer), s.labels(self._recipe.tau)) for s in group]
            states, labels = (torch.cat(part) for part in zip(*pairs, strict=True))
            *full, rest = torch.randperm(len(labels), generator=shuffle).split(BATCH_TOKENS)
            yield from ((states[rows], labels[rows], None) for rows in full)
            left_over = [(states[rest], labels[rest])]
        yield *left_over[0], None

    def _by_sequence(self, shards: Sequence[Shard]) -> Batches:
        for shard in shards:
            states, labels = shard.states(self._layer), shard.labels(self._recipe.tau)
            start, lengths = 0, []
            for length in shard.lengths():
                lengths.append(length)
                stop = start + sum(lengths)
                if stop - start >= BATCH_TOKENS or stop == len(labels):
                    yield states[start:stop], labels[start:stop], lengths
                    start, lengths = stop, []

    def _save(self) -> None:
        groups = {"now": self._network.state_dict(), "best": self._best}
        groups |= {str(i): state for i, state in self._optimiser.state_dict()["state"].items()}
        tensors = {f"{g}/{name}": t.cpu() for g in groups for name, t in groups[g].items()}
        write_tensors(self._checkpoint, tensors, standing=json.dumps(vars(self.status)))

    def _restore(self) -> None:
        groups: dict[str, dict[str, Tensor]] = {}
        with safetensors.safe_open(self._checkpoint, "pt") as file:
            self.status = _Status(**json.loads(file.metadata()["standing"]))
            for key in file.keys():  # noqa: SIM118
                group, name = key.split("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        self._network.load_state_dict(groups.pop("now"))
        self._best = groups.pop("best", {})
        moments = {int(i): state for i, state in groups.items()}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
