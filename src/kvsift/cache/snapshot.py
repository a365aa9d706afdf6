"""A sequence outside the block pool: what prefill produces, and what is saved."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvsift.cache.layer import PackedKV

RecurrentState = dict[str, Tensor]
"""The [1, ...] states of a hybrid model's recurrent layers. It is empty for any other model."""


def state_bytes(state: RecurrentState) -> int:
    return sum(tensor.nbytes for tensor in state.values())


class Past(NamedTuple):
    """The cached prefix that a prefill continues: a `Snapshot` whose layers are yielded lazily."""

    ids: list[int]
    prefilled: int
    layers: Iterator[PackedKV]
    shift: int
    replayed: tuple[Tensor, ...]
    pinned: tuple[range, ...]
    state: RecurrentState


@dataclass
class Snapshot:
    ids: list[int]
    prefilled: int
    """The length after the last prefill, and so at the last eviction. Later tokens are all held."""
    layers: list[PackedKV]
    shift: int = 0
    """After renumbering, a new token's position id is its index in `ids` minus this."""
    replayed: tuple[Tensor, ...] = ()
    """If the last eviction used a replay: for each layer, [kept slots, 2] scores, head by head."""
    pinned: tuple[range, ...] = ()
    """Positions that no eviction may drop."""
    is_wide: bool = False
    """Whether it holds more than its budget, until a late cut."""
    state: RecurrentState = field(default_factory=dict)

    def drain(self) -> Past:
        """Returns a `Past` that removes each layer from this snapshot, so that it can be freed."""
        layers = (self.layers.pop(0) for _ in range(len(self.layers)))
        return Past(
            self.ids, self.prefilled, layers, self.shift, self.replayed, self.pinned, self.state
        )
