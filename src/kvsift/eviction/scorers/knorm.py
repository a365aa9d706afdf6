"""KNorm (Devoto et al., 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True, kw_only=True)
class KNorm(Scorer):
    """Keeps the keys with the smallest L2 norm. Needs no queries, and has no window or sinks."""

    skip_layers: int = 0
    """How many leading layers are not evicted from, on top of the budget. The authors use 2."""

    def __post_init__(self) -> None:
        require_count("skip_layers", self.skip_layers, 0)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return [tokens if layer < self.skip_layers else budget for layer in range(layers)]

    def score(self, layer: Layer) -> Tensor:
        # Use the reciprocal, since GraphKV's decay would increase a negated norm.
        return 1 / layer.keys.float().norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
