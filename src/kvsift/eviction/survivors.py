"""Keeps the best tokens of several heads and layers, without waiting for the device."""

from collections import deque
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.slots import KVSlots
from kvsift.cache.transfer import to_device
from kvsift.eviction.ranking import LOWEST_RANK, index_of

_SPARE_SLOTS = 64  # Rejected tokens are written here, spread out so that threads do not collide.


class _OfferedLayer(NamedTuple):
    first_index: int
    heads: int
    tokens: int
    widths: tuple[int, int, int]
    device: torch.device


class Survivors:
    """A fixed buffer for each row, in which a layer's better tokens overwrite the worst ones.

    How many tokens each head keeps is known only on the device, until `counts` is read.
    """

    def __init__(self, capacities: list[int], key_dim: int, value_dim: int, like: Tensor) -> None:
        self.offered = 0
        """How many tokens each row has been offered, which is also the index of the next."""
        self._capacities, self._capacity = capacities, max(capacities)
        rows, slots = len(capacities), self._capacity + _SPARE_SLOTS
        self._ranks = like.new_full((rows, slots), LOWEST_RANK, dtype=torch.int64)
        self._rows = torch.arange(rows, device=like.device)[:, None]
        self._buffers = deque(
            like.new_empty(rows * slots, width, dtype=dtype)
            for width, dtype in ((key_dim, like.dtype), (value_dim, like.dtype), (1, torch.int32))
        )
        self._layers: list[_OfferedLayer] = []

    def offer(self, kv: DenseKV, ranks: Tensor) -> None:
        """Adds a layer, given [rows * heads, tokens] ranks whose indices start at `offered`.

        A token with a negative rank is never kept.
        """
        rows, device = len(self._capacities), self._ranks.device
        parts = kv.keys, kv.values, kv.positions[..., None]
        widths = kv.keys.shape[-1], kv.values.shape[-1], 1
        layer = _OfferedLayer(self.offered, len(ranks) // rows, kv.tokens, widths, ranks.device)
        self._layers.append(layer)
        ranks = ranks.to(device).view(rows, -1)
        self.offered += ranks.shape[1]
        if self.offered <= self._capacity:
            slots = torch.arange(layer.first_index, self.offered, device=device)
        else:
            slots = self._slots_for(ranks)
        slots = torch.add(slots, self._rows, alpha=self._ranks.shape[1]).flatten()
        self._ranks.view(-1).index_copy_(0, slots, ranks.flatten())
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[:, : part.shape[-1]].index_copy_(0, slots, part.to(device).flatten(0, 1))

    def counts(self) -> Tensor:
        """Returns the tokens kept by layer, row and head, flattened. Call it once, at the end."""
        ranks, rows, offered = self._ranks, len(self._capacities), self.offered
        ranks[:, self._capacity :] = LOWEST_RANK
        if min(self._capacities) < self._capacity:
            last = to_device(self._capacities, ranks.device)[:, None] - 1
            ranks.masked_fill_(ranks < ranks.sort(descending=True).values.gather(1, last), -1)
        # One sort orders the slots by layer, row, head and position. Dropped tokens come last.
        indices = index_of(ranks).where(ranks >= 0, offered)
        ends = [layer.first_index for layer in self._layers[1:]] + [offered]
        layers = torch.bucketize(indices, to_device(ends, ranks.device), right=True)
        keys, self._order = ((layers * rows + self._rows) * offered + indices).flatten().sort()
        head_starts = [
            (index * rows + row) * offered + first + tokens * np.arange(heads)
            for index, (first, heads, tokens, *_) in enumerate(self._layers)
            for row in range(rows)
        ]
        bounds = np.concatenate([*head_starts, [len(ends) * rows * offered]])
        return torch.searchsorted(keys, to_device(bounds, ranks.device)).diff()

    def layers(self, counts: list[int]) -> list[PackedKV]:
        """Empties the buffers into a `PackedKV` for each layer, given the values of `counts`."""
        unread, rows = iter(counts), len(self._capacities)
        by_layer = [tuple(islice(unread, rows * layer.heads)) for layer in self._layers]
        orders = self._order[: sum(counts)].split(list(map(sum, by_layer)))

        def gathered(part: int) -> list[Tensor]:
            buffer = self._buffers.popleft()  # The keys' buffer is freed before values are copied.
            return [
                buffer[:, : layer.widths[part]].index_select(0, order).to(layer.device)
                for layer, order in zip(self._layers, orders, strict=True)
            ]

        layers = zip(*map(gathered, range(3)), by_layer, strict=True)
        return [
            PackedKV.end_to_end(KVSlots(keys, values, positions[:, 0]), head_counts)
            for keys, values, positions, head_counts in layers
        ]

    def _slots_for(self, new: Tensor) -> Tensor:
        """Returns a slot for each of [rows, count] ranks: a worse token's, or else a spare."""
        ranks = torch.cat([self._ranks[:, : self._capacity], new], dim=1)
        worst = ranks.topk(new.shape[1], largest=False, sorted=False).indices.sort().values
        enters = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, worst, False)
        enters = enters[:, self._capacity :]
        # As many old tokens leave as new ones enter, and their slots are the first in `worst`.
        freed = worst.gather(1, (enters.cumsum(1) - 1).clamp_(min=0))
        return freed.where(enters, self._capacity + new % _SPARE_SLOTS)
