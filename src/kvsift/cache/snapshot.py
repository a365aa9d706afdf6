"""A sequence outside the block pool: what a prefill continues and produces, and what is saved."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from kvsift.cache.layer import DenseKV, PackedKV

RecurrentState = dict[str, Tensor]
"""The [1, ...] states of a hybrid model's recurrent layers. It is empty for any other model."""


def state_bytes(state: RecurrentState) -> int:
    return sum(tensor.nbytes for tensor in state.values())


@dataclass
class Snapshot:
    ids: list[int]
    prefilled: int
    """The length after the last prefill, and so at the last eviction. Later tokens are all held.

    It is 0 for a prefix from the store, which is continued as if it had just been prefilled.
    """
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
    lazy_layers: Iterable[PackedKV] = ()
    """An alternative to `layers`: each is copied out of the pool only when `drain` reaches it."""
    joined: Callable[[int, DenseKV], DenseKV] | None = None
    """If set, it returns a layer with new tokens after it, in one copy where `drain` takes two."""

    def drain(self) -> Iterator[PackedKV]:
        """Yields each layer and removes it from this snapshot, so that it can be freed."""
        while self.layers:
            yield self.layers.pop(0)
        yield from self.lazy_layers
