"""What a scorer needs of a layer's queries, gathered during prefill."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.cache.rope import Rope
from kvsift.eviction.scorer import Forecast, Scorer

QueryStats = dict[str, Tensor]
"""Its tensors are replaced and never written to, except `received` by the call that extends it."""

PER_TOKEN = ("received", "queries", "replayed")

_FORECAST_POSITIONS = 512
_UNTYPICAL_TOKENS = 4  # A sequence's first queries are unlike all later ones.


@dataclass(frozen=True)
class Observer:
    window: int = 0
    needs: Collection[str] = ()

    @classmethod
    def of(cls, scorers: Collection[Scorer]) -> "Observer":
        """Returns an observer of all that these scorers need."""
        window = max((scorer.window for scorer in scorers), default=0)
        return cls(window, {need for scorer in scorers for need in scorer.needs})

    def observe(
        self, known: QueryStats, queries: Tensor, held: int, first: int, rope: Rope | None
    ) -> QueryStats:
        """queries is [heads, group, new, dim], rotated for the positions from `first` on.

        They belong to the last of `held` slots.
        """
        heads, _, new, dim = queries.shape
        stats = dict(known)

        def extend(name: str, more: Tensor, start: Tensor) -> None:
            stats[name] = torch.cat([known.get(name, start), more], dim=1)

        if self.window:
            stats["window"] = self._latest(known.get("window"), queries)
        if "received" in self.needs:
            zeros = queries.new_zeros(heads, held, dtype=torch.float32)
            extend("received", zeros[:, :new], zeros[:, new:])
        if "queries" in self.needs:
            extend("queries", queries.mean(dim=1), queries.new_zeros(heads, held - new, dim))
        if "forecast" in self.needs:
            assert rope is not None
            stats["moments"] = known.get("moments", 0) + _moments(queries, first, rope)
        return stats

    def observe_reader(self, known: QueryStats, queries: Tensor, nth: int) -> QueryStats:
        """For the `nth` later layer that attends to the same keys."""
        name = f"window {nth}"
        return known | {name: self._latest(known.get(name), queries)} if self.window else known

    def _latest(self, known: Tensor | None, queries: Tensor) -> Tensor:
        recent = [queries[:, :, :0] if known is None else known, queries[:, :, -self.window :]]
        return torch.cat(recent, dim=2)[:, :, -self.window :]


def window_of(stats: QueryStats) -> Tensor:
    """[heads, group, window, dim]. Layers that share the keys join the group."""
    windows = [own for name, own in stats.items() if name.startswith("window")]
    return windows[0] if len(windows) == 1 else torch.cat(windows, dim=1)


def _moments(queries: Tensor, first: int, rope: Rope) -> Tensor:
    """[heads, group, dim + 1, dim + 1]: the products of the unrotated queries, with a 1 appended.

    So one matrix holds their count, their sum and the sum of their outer products.
    """
    positions = torch.arange(first, first + queries.shape[2], device=queries.device)
    typical = slice(max(0, _UNTYPICAL_TOKENS - first), None)

    def of_head(own: Tensor) -> Tensor:
        plain = rope.rotate(own[:, typical], -positions[typical])
        extended = torch.nn.functional.pad(plain, (0, 1), value=1)
        return extended.mT @ extended

    with torch.autocast(queries.device.type, enabled=False):
        return torch.stack([of_head(own) for own in queries])


def forecast(stats: QueryStats, following: int, scale: float, rope: Rope) -> Forecast:
    """Of the queries at the positions from `following` on."""
    moments = stats["moments"]
    moments = moments / moments[..., -1:, -1:].clamp(min=1)
    mean = moments[..., -1, :-1]
    covariance = moments[..., :-1, :-1] - mean[..., None] * mean[..., None, :]
    ahead = torch.arange(following, following + _FORECAST_POSITIONS, device=mean.device)
    covariance = rope.mean_rotation(rope.mean_rotation(covariance, ahead).mT, ahead)
    return Forecast(scale * rope.mean_rotation(mean, ahead), scale**2 * covariance)
