"""The best tokens of several heads and layers, chosen without a wait for the device."""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.dense import DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.slots import KVSlots
from kvsift.cache.transfer import to_device
from kvsift.eviction.ranking import LOWEST_RANK, index_of

_SPARE_SLOTS = 64  # Rejected tokens are written here, spread out so that threads do not collide.


class _Offered(NamedTuple):
    first_index: int
    heads: int
    tokens: int
    widths: tuple[int, int, int]
    device: torch.device


class Survivors:
    """A buffer of fixed size. A layer's better tokens overwrite the worst ones in it.

    How many each head keeps is known only on the device, until `counts` is read.
    """

    def __init__(self, capacity: int, key_dim: int, value_dim: int, like: Tensor) -> None:
        self.offered = 0
        """The tokens so far, which is the index of the next."""
        self._capacity, slots = capacity, capacity + _SPARE_SLOTS
        self._ranks = like.new_full((slots,), LOWEST_RANK, dtype=torch.int64)
        keys, values = like.new_empty(slots, key_dim), like.new_empty(slots, value_dim)
        self._parts = deque([keys, values, like.new_empty(slots, 1, dtype=torch.int32)])
        self._layers: list[_Offered] = []

    def offer(self, kv: DenseKV, ranks: Tensor) -> None:
        """ranks is [heads, tokens], numbered from `offered`. A negative one is never kept."""
        parts = kv.keys, kv.values, kv.positions[..., None]
        widths = kv.keys.shape[-1], kv.values.shape[-1], 1
        self._layers.append(_Offered(self.offered, len(ranks), kv.tokens, widths, ranks.device))
        start, self.offered = self.offered, self.offered + ranks.numel()
        pairs = [
            (buffer[:, : part.shape[-1]], part.to(buffer.device))
            for buffer, part in zip(self._parts, parts, strict=True)
        ]
        ranks = ranks.to(self._ranks.device)
        if self.offered <= self._capacity:
            for buffer, part in [*pairs, (self._ranks, ranks)]:
                buffer[start : self.offered].view_as(part).copy_(part)
            return
        slots = self._slots_for(ranks.flatten())
        for buffer, part in [*pairs, (self._ranks, ranks)]:
            buffer.index_copy_(0, slots, part.flatten(0, 1))

    def counts(self) -> Tensor:
        """How many each head of each layer keeps. Call it once, after the last layer."""
        ranks = self._ranks[: self._capacity]
        self._indices, self._order = index_of(ranks).where(ranks >= 0, self.offered).sort()
        starts = [own.first_index + own.tokens * np.arange(own.heads) for own in self._layers]
        bounds = to_device(np.concatenate([*starts, [self.offered]]), ranks.device)
        return torch.searchsorted(self._indices, bounds).diff()

    def layers(self, counts: list[int]) -> list[PackedKV]:
        """Empty the buffer, given what `counts` gave."""
        unread = iter(counts)
        by_layer = [tuple(next(unread) for _ in range(own.heads)) for own in self._layers]
        orders = self._order[: sum(counts)].split([sum(own) for own in by_layer])

        def gathered(nth: int) -> list[Tensor]:
            buffer = self._parts.popleft()  # The keys' buffer is freed before values are copied.
            return [
                buffer[:, : own.widths[nth]].index_select(0, order).to(own.device)
                for own, order in zip(self._layers, orders, strict=True)
            ]

        return [
            PackedKV.end_to_end(KVSlots(keys, values, positions[:, 0]), own)
            for keys, values, positions, own in zip(*map(gathered, range(3)), by_layer, strict=True)
        ]

    def _slots_for(self, new: Tensor) -> Tensor:
        """The slot of each of these [count] ranks: one that a worse token frees, or a spare."""
        ranks = torch.cat([self._ranks[: self._capacity], new])
        worst = ranks.topk(len(new), largest=False, sorted=False).indices.sort().values
        enters = torch.ones_like(ranks, dtype=torch.bool).index_fill_(0, worst, False)
        enters = enters[self._capacity :]
        # As many old tokens leave as new ones enter, and theirs are the first of `worst`.
        freed = worst[(enters.cumsum(0) - 1).clamp_(min=0)]
        return freed.where(enters, self._capacity + new % _SPARE_SLOTS)
