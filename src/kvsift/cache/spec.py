"""Describes what each attention layer keeps in the cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.rope import Rope


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    device: torch.device
    heads: int
    key_dim: int
    value_dim: int
    bytes_per_token: int
    dtype: torch.dtype = torch.float32
    """The dtype of the keys and values that the layer attends to, before any quantisation."""
    window: int | None
    """The sliding window, or None for full attention."""
    rope: Rope | None
    """The layer's rotary embedding, or None if it has none that kvsift recognises."""
    readers: int = 0
    """How many later layers attend to these keys too, and cache none themselves."""
    quantisable: bool = True
    """False if the keys have so large a bias that `cache_bits` must leave this layer alone."""
    copying: Callable[[], Tensor] = field(compare=False, repr=False)
    """Returns [heads]: how much each head copies from the text. The first call runs the model."""
    gate: Callable[[torch.device], Any] = field(compare=False, repr=False)
    """Returns this layer's part of the eviction gate, or raises if there is none."""

    def reachable(self, tokens: int) -> int:
        """Returns how many of the last `tokens` the next query can see."""
        return tokens if self.window is None else min(tokens, max(1, self.window - 1))

    def stored_bits(self, cache_bits: int | None) -> int | None:
        return cache_bits if self.quantisable else None


def layer_bytes(specs: list[LayerSpec], bits: int | None) -> tuple[int, ...]:
    """Returns one token's bytes in each layer. A quantised vector has a byte for its scale."""
    return tuple(
        spec.heads * ((spec.key_dim + spec.value_dim) * bits // 8 + 2)
        if bits and spec.quantisable
        else spec.bytes_per_token
        for spec in specs
    )


def full_bytes(specs: list[LayerSpec], tokens: int, bits: int | None = None) -> int:
    """Returns the bytes of a sequence with nothing evicted."""
    pairs = zip(specs, layer_bytes(specs, bits), strict=True)
    return sum(spec.reachable(tokens) * token_bytes for spec, token_bytes in pairs)
