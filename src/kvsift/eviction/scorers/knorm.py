"""KNorm (Devoto et al., 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True, kw_only=True)
class KNorm(Scorer):
    """Keeps the shortest keys. Needs no queries and protects nothing."""

    skip_layers: int = 0
    """Leave this many first layers whole, over and above the budget. The authors use 2."""

    def __post_init__(self) -> None:
        require_count("skip_layers", self.skip_layers, 0)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return [tokens if layer < self.skip_layers else budget for layer in range(layers)]

    def score(self, layer: Layer) -> Tensor:
        # The reciprocal, not the negative: GraphKV's decay would raise a negative score.
        return 1 / layer.keys.float().norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)
