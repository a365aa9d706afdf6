"""SnapKV (Li et al., 2024), with the settings that GraphKV uses."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count
from kvsift.eviction.scorer import Layer, Scorer

POOLS: dict[str, Callable[..., Tensor]] = {"avg": F.avg_pool1d, "max": F.max_pool1d}


def require_kernel(kernel: int) -> None:
    require_count("kernel", kernel, 1)
    if kernel % 2 == 0:
        raise KvsiftError(f"kernel must be odd, so that it has a centre, not {kernel}.")


def pool_before_window(scores: Tensor, window: int, kernel: int, pooling: str) -> Tensor:
    """Smooths [heads, group, tokens] along the keys, to [heads, tokens] with 0 in the window."""
    tokens = scores.shape[-1]
    if tokens <= window:
        return scores.new_zeros(scores.shape[0], tokens)
    # The window is dropped first, or its large scores would leak onto the tokens before it.
    pooled = POOLS[pooling](scores[..., :-window], kernel, 1, kernel // 2)
    return F.pad(pooled.mean(dim=1), (0, window))


@dataclass(frozen=True, kw_only=True)
class SnapKV(Scorer):
    """Keeps what the end of the prompt attends to, and its surroundings."""

    window: int = 32
    kernel: int = 7
    """How many adjacent keys share a score."""
    pooling: str = "avg"
    """How those keys' scores are pooled: "avg" or "max"."""

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        require_kernel(self.kernel)
        require_choice("pooling", self.pooling, POOLS)

    def score(self, layer: Layer) -> Tensor:
        votes = layer.attention.sum(dim=2)  # [heads, group, tokens]
        return pool_before_window(votes, self.window, self.kernel, self.pooling)
