"""StreamingLLM (Xiao et al., 2024), without renumbering the positions."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, Scorer


@dataclass(frozen=True, kw_only=True)
class Streaming(Scorer):
    """Keeps the first few tokens and the most recent."""

    sinks: int = 4

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.positions + 1
