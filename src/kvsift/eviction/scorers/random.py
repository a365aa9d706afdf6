"""Random eviction, the baseline that any scorer should beat."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True, kw_only=True)
class Random(Scorer):
    """Keeps a uniform sample in each head."""

    seed: int = 0
    window: int = 0

    def __post_init__(self) -> None:
        require_count("seed", self.seed, 0)
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        # A separate CPU generator chooses alike on any device, and does not disturb sampling.
        # The last position is in the seed so that a later turn does not repeat the draw.
        seed_text = f"{self.seed}/{layer.index}/{int(layer.positions.max())}"
        generator = torch.Generator().manual_seed(random.Random(seed_text).getrandbits(32))
        return torch.rand(layer.positions.shape, generator=generator, device="cpu")
