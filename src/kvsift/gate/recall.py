"""Measures how many of the highest-loss tokens a gate picks, and two baselines to compare with."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvsift.gate.file import GateNetwork
from kvsift.gate.recipe import share_of
from kvsift.gate.shards import Shard, top_of_each

Scores = Callable[[Shard], Tensor]
"""Maps a shard to [tokens] scores. The highest are picked."""

_RESAMPLES = 1000


def by_gate(network: GateNetwork, layer: int) -> Scores:
    @torch.no_grad()
    def scores(shard: Shard) -> Tensor:
        return network(shard.states(layer).to(network.keys), shard.lengths()).cpu()

    return scores


def by_rarity(train: Sequence[Shard]) -> Scores:
    def ids_of(shard: Shard) -> list[int]:
        return [token for ids in shard.sequences() for token in ids[1:]]

    counts = Counter(token for shard in train for token in ids_of(shard))
    return lambda shard: torch.tensor([-counts[token] for token in ids_of(shard)])


def chance(shards: Sequence[Shard], tau: float) -> float:
    """Returns the expected recall of picking tokens at random."""
    picks = [(share_of(length, tau), length) for shard in shards for length in shard.lengths()]
    return sum(k * k / length for k, length in picks) / sum(k for k, _ in picks)


class Recall:
    """The share of each sequence's top `tau` by loss that is also in its top `tau` by `scores`."""

    def __init__(self, shards: Sequence[Shard], scores: Scores, tau: float) -> None:
        found: Counter[int] = Counter()
        positives: Counter[int] = Counter()
        outcomes = []
        for shard in shards:
            lengths, labels = shard.lengths(), shard.labels(tau)
            hits = labels & top_of_each(scores(shard).split(lengths), tau)
            outcomes.append(hits[labels])
            by_sequence = zip(shard.documents(), hits.split(lengths), strict=True)
            for document, sequence_hits in by_sequence:
                found[document] += int(sequence_hits.sum())
                positives[document] += share_of(len(sequence_hits), tau)
        self._documents = torch.tensor([[found[d], positives[d]] for d in positives])
        self.value = found.total() / positives.total()
        self.found = torch.cat(outcomes)
        """[positives], bool: which of the true top tokens were picked."""

    def interval(self) -> list[float] | None:
        """Returns a 95% bootstrap interval over documents, or None if there is only one."""
        count, generator = len(self._documents), torch.Generator().manual_seed(0)
        if count < 2:
            return None
        resamples = (torch.randint(count, (count,), generator=generator) for _ in range(_RESAMPLES))
        found, positives = torch.stack([self._documents[rows].sum(dim=0) for rows in resamples]).T
        recalls = found.double() / positives
        return [recalls.quantile(end).item() for end in (0.025, 0.975)]
