"""Wrappers that let heads, or heads and layers, compete for one budget."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from kvsift.errors import require_number
from kvsift.keep.scorer import Layer, Rivalry, Wrapper, checked_scores


@dataclass(frozen=True)
class AdaKV(Wrapper):
    """Ada-KV (Feng et al., 2024): a layer's heads share its budget by score."""

    _: KW_ONLY
    floor: float = 0.2
    """The share of an equal budget, beyond the window and sinks, that each head is sure of."""

    def __post_init__(self) -> None:
        require_number("floor", self.floor, 0, 1)
        self._inherit(_rivalry=Rivalry(across_layers=False, floor=self.floor))

    def score(self, layer: Layer) -> Tensor:
        return checked_scores(self.base, layer)


@dataclass(frozen=True)
class Global(Wrapper):
    """All heads of all layers share the whole budget by score."""

    _: KW_ONLY
    floor: float = 0
    """As for `AdaKV`."""

    def __post_init__(self) -> None:
        require_number("floor", self.floor, 0, 1)
        self._inherit(_rivalry=Rivalry(across_layers=True, floor=self.floor))

    def score(self, layer: Layer) -> Tensor:
        return checked_scores(self.base, layer)
