"""kvsift's scorer for a text whose questions are not known yet."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import Layer, replayed_squares
from kvsift.eviction.scorers.kvzip import KVzip


@dataclass(frozen=True, kw_only=True)
class Recital(KVzip):
    """Replays as KVzip does, but sums squared attention, to favour keys that many tokens need."""

    window: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        return replayed_squares(layer)
