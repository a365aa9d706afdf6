"""Collects the statistics of a layer's queries that scorers need, during prefill."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.cache.rope import Rope
from kvsift.eviction.scorer import Forecast, Scorer

QueryStats = dict[str, Tensor]
"""A layer's statistics, which forks may share. Only a newly extended `received` is written to."""

PER_TOKEN = ("received", "queries", "replayed")

_FORECAST_POSITIONS = 512
_UNTYPICAL_TOKENS = 4  # A sequence's first queries are unlike all later ones.


@dataclass(frozen=True)
class Observer:
    """Keeps the last `window` queries, and the statistics named in `needs`."""

    window: int = 0
    needs: Collection[str] = ()

    @classmethod
    def of(cls, scorers: Collection[Scorer]) -> "Observer":
        """Returns an observer of all that these scorers need."""
        window = max((scorer.window for scorer in scorers), default=0)
        return cls(window, {need for scorer in scorers for need in scorer.needs})

    def observe(
        self, earlier: QueryStats, queries: Tensor, held: int, first: int, rope: Rope | None
    ) -> QueryStats:
        """Returns `earlier` extended by [heads, group, new, dim] queries.

        The queries are rotated for the positions from `first` on, and are the last of `held` slots.
        """
        heads, _, new, dim = queries.shape
        stats = dict(earlier)

        def extend(name: str, more: Tensor, start: Tensor) -> None:
            stats[name] = torch.cat([earlier.get(name, start), more], dim=1)

        if self.window:
            stats["window"] = self._latest(earlier.get("window"), queries)
        if "received" in self.needs:
            zeros = queries.new_zeros(heads, held, dtype=torch.float32)
            extend("received", zeros[:, :new], zeros[:, new:])
        if "queries" in self.needs:
            extend("queries", queries.mean(dim=1), queries.new_zeros(heads, held - new, dim))
        if "forecast" in self.needs:
            assert rope is not None
            stats["moments"] = earlier.get("moments", 0) + _moments(queries, first, rope)
        return stats

    def observe_reader(self, earlier: QueryStats, queries: Tensor, nth: int) -> QueryStats:
        """Adds the last queries of a later layer that shares these keys. `nth` tells it apart."""
        name = f"window {nth}"
        return (
            earlier | {name: self._latest(earlier.get(name), queries)} if self.window else earlier
        )

    def _latest(self, earlier: Tensor | None, queries: Tensor) -> Tensor:
        recent = [queries[:, :, :0] if earlier is None else earlier, queries[:, :, -self.window :]]
        return torch.cat(recent, dim=2)[:, :, -self.window :]


def window_of(stats: QueryStats) -> Tensor:
    """Returns the [heads, group, window, dim] queries. Layers that share keys join the group."""
    windows = [queries for name, queries in stats.items() if name.startswith("window")]
    return windows[0] if len(windows) == 1 else torch.cat(windows, dim=1)


def _moments(queries: Tensor, first: int, rope: Rope) -> Tensor:
    """Returns [heads, group, dim + 1, dim + 1]: the summed outer products of unrotated queries.

    A 1 is appended to each query, so that the matrix also holds their count and their sum.
    """
    positions = torch.arange(first, first + queries.shape[2], device=queries.device)
    typical = slice(max(0, _UNTYPICAL_TOKENS - first), None)

    def of_head(head_queries: Tensor) -> Tensor:
        unrotated = rope.rotate(head_queries[:, typical], -positions[typical])
        extended = torch.nn.functional.pad(unrotated, (0, 1), value=1)
        return extended.mT @ extended

    with torch.autocast(queries.device.type, enabled=False):
        return torch.stack(list(map(of_head, queries)))


def forecast(stats: QueryStats, next_position: int, scale: float, rope: Rope) -> Forecast:
    """Predicts the distribution of the queries at the positions from `next_position` on."""
    moments = stats["moments"]
    moments = moments / moments[..., -1:, -1:].clamp(min=1)
    mean = moments[..., -1, :-1]
    covariance = moments[..., :-1, :-1] - mean[..., None] * mean[..., None, :]
    ahead = torch.arange(next_position, next_position + _FORECAST_POSITIONS, device=mean.device)
    covariance = rope.mean_rotation(rope.mean_rotation(covariance, ahead).mT, ahead)
    return Forecast(scale * rope.mean_rotation(mean, ahead), scale**2 * covariance)
