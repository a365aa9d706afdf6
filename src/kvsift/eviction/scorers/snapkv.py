"""SnapKV (Li et al., 2024), with the settings that GraphKV uses."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import require_choice, require_count
from kvsift.eviction.scorer import Layer, Scorer
from kvsift.eviction.scorers.pooling import POOLS, pool_before_window, require_kernel


@dataclass(frozen=True, kw_only=True)
class SnapKV(Scorer):
    """Keeps what the end of the prompt attends to, and its surroundings."""

    window: int = 32
    kernel: int = 7
    """How many adjacent keys share a score."""
    pooling: str = "avg"
    """How they share it: "avg" or "max"."""

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        require_kernel(self.kernel)
        require_choice("pooling", self.pooling, POOLS)

    def score(self, layer: Layer) -> Tensor:
        votes = layer.attention.sum(dim=2)  # [heads, group, tokens]
        return pool_before_window(votes, self.window, self.kernel, self.pooling)
