"""The control that any scorer should beat."""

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
        # Its own CPU generator: the same choice on any device, and sampling is undisturbed.
        # The last position is in the seed so that a later turn does not repeat the draw.
        stream = f"{self.seed}/{layer.index}/{int(layer.positions.max())}"
        generator = torch.Generator().manual_seed(random.Random(stream).getrandbits(32))
        return torch.rand(layer.positions.shape, generator=generator, device="cpu")
