"""KeyDiff (Park et al., 2025)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kvsift.eviction.scorer import QUESTION_TOKENS, Layer, Scorer, Traits


@dataclass(frozen=True)
class KeyDiff(Scorer):
    """Keeps the keys that point furthest from their head's mean direction. Needs no queries."""

    _traits = Traits(later_window=QUESTION_TOKENS)

    def score(self, layer: Layer) -> Tensor:
        unit = F.normalize(layer.keys.float(), dim=-1)
        mean_direction = F.normalize(unit.sum(dim=1, keepdim=True), dim=-1)
        return (1 - (unit * mean_direction).sum(dim=-1)).clamp(min=0)
