"""TOVA (Oren et al., 2024)."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True)
class TOVA(Scorer):
    """Keeps what the last token attends to, the same in every head of a layer."""

    window = 1

    def score(self, layer: Layer) -> Tensor:
        return layer.attention[:, :, -1].mean(dim=(0, 1)).expand_as(layer.positions)
