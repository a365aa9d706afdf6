"""CAKE (Qin et al., 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count, require_number
from kvsift.eviction.scorer import Layer, Scorer
from kvsift.eviction.scorers.snapkv import pool_before_window, require_kernel


@dataclass(frozen=True, kw_only=True)
class CAKE(Scorer):
    """Scores keys by the mean and variance of attention, and favours layers that spread it."""

    window: int = 32
    kernel: int = 5
    gamma: float = 200
    """The weight of the variance over the window's queries, relative to their mean."""
    tau1: float = 1
    """A layer's preference is entropy ** (1 / tau1) * variance ** (1 / tau2)."""
    tau2: float = 1

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        require_kernel(self.kernel)
        require_number("gamma", self.gamma, 0)
        require_number("tau1", self.tau1, 0, above=True)
        require_number("tau2", self.tau2, 0, above=True)

    def score(self, layer: Layer) -> Tensor:
        attention = layer.attention  # [heads, group, window, tokens]
        scores = attention.mean(dim=2) + self.gamma * _variance(attention)
        return pool_before_window(scores, self.window, self.kernel, "avg")

    def preference(self, layer: Layer) -> float:
        attention = layer.attention[..., : -self.window]
        entropy = torch.special.entr(attention).sum().cpu().double()
        variance = _variance(attention).sum().cpu().double()
        return float(entropy ** (1 / self.tau1) * variance ** (1 / self.tau2))


def _variance(attention: Tensor) -> Tensor:
    """Returns the sample variance over the queries, or 0 if there is only one."""
    deviations = attention - attention.mean(dim=2, keepdim=True)
    return deviations.square_().sum(dim=2) / max(1, attention.shape[2] - 1)
