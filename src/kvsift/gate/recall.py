"""How much of the true top tau a gate finds, beside chance and a table of token frequencies."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvsift.gate.network import GateNetwork
from kvsift.gate.shards import Labelled, top_of_each
from kvsift.gate.share import share_of

Scores = Callable[[Labelled], Tensor]
"""A shard -> [tokens]. Higher is picked first."""

_RESAMPLES = 1000


def by_gate(network: GateNetwork, layer: int) -> Scores:
    @torch.no_grad()
    def scores(shard: Labelled) -> Tensor:
        return network(shard.states(layer).to(network.keys), shard.lengths()).cpu()

    return scores


def by_rarity(train: Sequence[Labelled]) -> Scores:
    def ids_of(shard: Labelled) -> list[int]:
        return torch.cat([ids[1:] for ids in shard.shard.sequences()]).tolist()

    counts = Counter(token for shard in train for token in ids_of(shard))
    return lambda shard: torch.tensor([-counts[token] for token in ids_of(shard)])


def chance(shards: Sequence[Labelled], tau: float) -> float:
    picks = [(share_of(length, tau), length) for shard in shards for length in shard.lengths()]
    return sum(k * k / length for k, length in picks) / sum(k for k, _ in picks)


class Recall:
    """Each sequence's top tau by `scores`, against its top tau by loss."""

    def __init__(self, shards: Sequence[Labelled], scores: Scores, tau: float) -> None:
        found: Counter[int] = Counter()
        positives: Counter[int] = Counter()
        outcomes = []
        for shard in shards:
            lengths, labels = shard.lengths(), shard.labels(tau)
            hits = labels & top_of_each(scores(shard).split(lengths), tau)
            outcomes.append(hits[labels])
            for document, own in zip(shard.shard.documents(), hits.split(lengths), strict=True):
                found[document] += int(own.sum())
                positives[document] += share_of(len(own), tau)
        self._documents = torch.tensor([[found[d], positives[d]] for d in positives])
        self.value = found.total() / positives.total()
        self.found = torch.cat(outcomes)
        """[positives], bool: which of the true top tokens were picked."""

    def interval(self) -> list[float] | None:
        """95%, by resampling documents."""
        count, generator = len(self._documents), torch.Generator().manual_seed(0)
        if count < 2:
            return None
        drawn = (torch.randint(count, (count,), generator=generator) for _ in range(_RESAMPLES))
        found, positives = torch.stack([self._documents[rows].sum(dim=0) for rows in drawn]).T
        recalls = found.double() / positives
        return [recalls.quantile(end).item() for end in (0.025, 0.975)]
