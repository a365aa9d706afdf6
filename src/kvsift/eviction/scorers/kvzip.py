"""KVzip (Kim et al., 2025)."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import QUESTION_TOKENS, BudgetSharing, Layer, Scorer, Traits


@dataclass(frozen=True, kw_only=True)
class KVzip(Scorer):
    """Keeps what the model needs to repeat the text, with one threshold for all heads."""

    sinks: int = 4
    needs = ("replayed",)
    _traits = Traits(BudgetSharing(across_layers=True, floor=0), later_window=QUESTION_TOKENS)

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.replayed
