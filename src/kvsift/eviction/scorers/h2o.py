"""H2O (Zhang et al., 2023), in the one-pass form that GraphKV uses."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True, kw_only=True)
class H2O(Scorer):
    """Keeps the heavy hitters: the keys that the whole prompt attended to most."""

    window: int = 32
    needs = ("received",)

    def __post_init__(self) -> None:
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.received
