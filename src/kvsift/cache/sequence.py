"""One sequence's share of the cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kvsift.cache.packed import PackedKV


@dataclass
class Row:
    """The tokens that a sequence has seen, and what each layer still holds of them."""

    ids: list[int]
    settled: int
    """Tokens seen at the last cut. Every layer holds all the later ones."""
    layers: list[PackedKV]
    shift: int = 0
    """Once keys are renumbered, the model takes a new token's position to be this much less."""
    replayed: tuple[Tensor, ...] = ()
    """Where the last cut used a replay: for each layer, [slots it kept, 2] scores, head by head."""

    def rewound(self, length: int) -> "Row":
        """This row as it was after `length` tokens, which may not lie before the last cut."""
        layers = [lanes.without_last(len(self.ids) - length) for lanes in self.layers]
        return Row(self.ids[:length], self.settled, layers, self.shift, self.replayed)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many tokens two sequences share before they part."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
