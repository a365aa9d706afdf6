"""Wrappers that say whether heads, or heads and layers, compete for one budget."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from kvsift.errors import require_number
from kvsift.eviction.scorer import BudgetSharing, Layer, Wrapper


@dataclass(frozen=True)
class _Competing(Wrapper):
    _: KW_ONLY
    floor: float = 0
    """The share of an equal budget, beyond the window and sinks, that each head is guaranteed."""
    _across_layers: ClassVar[bool]

    def __post_init__(self) -> None:
        require_number("floor", self.floor, 0, 1)
        self._inherit(sharing=BudgetSharing(self._across_layers, self.floor), is_headwise=False)


@dataclass(frozen=True)
class AdaKV(_Competing):
    """Ada-KV (Feng et al., 2024): a layer's heads share its budget by score."""

    _: KW_ONLY
    floor: float = 0.2
    _across_layers = False


@dataclass(frozen=True)
class Global(_Competing):
    """All heads of all layers share the whole budget by score."""

    _across_layers = True


@dataclass(frozen=True)
class Even(Wrapper):
    """Keeps the same count in every head and layer, as an engine with one block table needs."""

    def __post_init__(self) -> None:
        self._inherit(sharing=None)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return [budget] * layers

    def preference(self, layer: Layer) -> None:
        return None
