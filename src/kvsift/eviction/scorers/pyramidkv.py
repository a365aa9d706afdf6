"""PyramidKV (Cai et al., 2024)."""

from dataclasses import dataclass
from fractions import Fraction

from kvsift.errors import require_number
from kvsift.eviction.scorers.snapkv import SnapKV
from kvsift.eviction.shares import round_keeping_total


@dataclass(frozen=True, kw_only=True)
class PyramidKV(SnapKV):
    """Uses SnapKV's scores, with budgets that fall linearly from the first layer to the last."""

    beta: float = 20
    """The last layer gets 1 / beta of the mean budget, not counting the window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta, 1)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        if layers == 1:
            return [budget]
        mean = budget - self.window
        first = min(2 * mean - mean / Fraction(self.beta), Fraction(tokens - self.window))
        last = 2 * mean - first
        budgets = [first + (last - first) * layer / (layers - 1) for layer in range(layers)]
        return [self.window + count for count in round_keeping_total(budgets)]
