"""One layer of one sequence, either padded into dense tensors or packed with no padding."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.ranges import ranges
from kvsift.cache.slots import KVSlots
from kvsift.cache.transfer import to_device

PAD = -1


class DenseKV(NamedTuple):
    """A layer's keys and values, with each head's tokens in order of position.

    A head with fewer tokens than the others is padded at the front: zero vectors at position `PAD`.
    """

    keys: Tensor  # [heads, tokens, dim]
    values: Tensor  # [heads, tokens, dim]
    positions: Tensor  # [heads, tokens], int32

    @classmethod
    def of_new_tokens(
        cls, key: Tensor, value: Tensor, positions: Tensor | int, dtype: torch.dtype
    ) -> "DenseKV":
        """Wraps a model's [1, heads, new, dim] key and value. An int is the first position."""
        if isinstance(positions, int):
            stop = positions + key.shape[2]
            positions = torch.arange(positions, stop, dtype=torch.int32, device=key.device)
        parts = key[0].to(dtype), value[0].to(dtype), positions.expand(key.shape[1], -1)
        return cls(*(part.contiguous() for part in parts))

    @property
    def tokens(self) -> int:
        return self.positions.shape[1]

    @property
    def with_values(self) -> "DenseKV":
        """This layer with its keys as values too, if it stores a latent (MLA) and no values."""
        return self if self.values.shape[-1] else self._replace(values=self.keys)

    def followed_by(self, *later: "DenseKV") -> "DenseKV":
        return DenseKV(*(torch.cat(parts, dim=1) for parts in zip(self, *later, strict=True)))

    def span(self, start: int, stop: int | None = None) -> "DenseKV":
        """Returns a view of the columns from `start` to `stop`."""
        return DenseKV(*(part[:, start:stop] for part in self))

    def take(self, columns: Tensor) -> "DenseKV":
        """Returns a copy of the [heads, kept] `columns`."""
        heads = torch.arange(len(columns), device=columns.device)[:, None]
        return DenseKV(*(part[heads, columns] for part in self))


class PackedKV(NamedTuple):
    slots: KVSlots
    starts: tuple[int, ...]
    """Each head's first slot. Slots outside the heads' runs are ignored."""
    counts: tuple[int, ...]

    @classmethod
    def of(cls, dense: DenseKV, counts: tuple[int, ...] | None = None) -> "PackedKV":
        """Packs a dense layer. `counts` gives each head's tokens, if some heads are padded."""
        counts = counts or (dense.tokens,) * len(dense.positions)
        starts = tuple((head + 1) * dense.tokens - count for head, count in enumerate(counts))
        return cls(KVSlots(*(part.flatten(0, 1) for part in dense)), starts, counts)

    @classmethod
    def end_to_end(cls, slots: KVSlots, counts: tuple[int, ...]) -> "PackedKV":
        return cls(slots, tuple(accumulate(counts[:-1], initial=0)), counts)

    @property
    def device(self) -> torch.device:
        return self.slots.keys.device

    @property
    def longest(self) -> int:
        return max(self.counts)

    @property
    def padding(self) -> tuple[int, ...]:
        """Each head's padding columns in `dense`. It is empty if the heads are equally long."""
        longest = self.longest
        return tuple(longest - count for count in self.counts) if min(self.counts) < longest else ()

    def dense(self, dtype: torch.dtype = torch.float32) -> DenseKV:
        """Returns this layer padded, as a view if possible. Quantised slots decode to `dtype`."""
        strides = {later - earlier for earlier, later in pairwise(self.starts)} or {1}
        if not self.padding and len(strides) == 1:
            shape, stride = (len(self.starts), self.longest), strides.pop()

            def view(part: Tensor) -> Tensor:
                steps = stride * part.stride(0), *part.stride()
                return part[self.starts[0] :].as_strided((*shape, *part.shape[1:]), steps)

            return DenseKV(*self.slots.map(view).dequantised(dtype).tensors)
        ends = to_device(np.add(self.starts, self.counts), self.device)[:, None]
        slots = ends + torch.arange(-self.longest, 0, device=self.device)
        parts = self.slots.select(slots.flatten().clamp_(min=0)).dequantised(dtype).tensors
        # Filling by index is several times faster than filling by a broadcast mask.
        head_starts = np.arange(len(self.counts)) * self.longest
        padding = to_device(ranges(head_starts, self.longest - np.array(self.counts)), self.device)
        for part, blank in zip(parts, (0, 0, PAD), strict=True):
            part.index_fill_(0, padding, blank)
        return DenseKV(*(part.unflatten(0, slots.shape) for part in parts))

    def columns_among(self, positions: Tensor) -> Tensor:
        """Finds each held token in the [heads, tokens] `positions`. Returns its column, flat."""
        held = self.dense().positions.contiguous()
        columns = torch.searchsorted(positions.contiguous(), held).flatten()
        counts = np.array(self.counts)
        real = ranges(np.arange(1, len(counts) + 1) * self.longest - counts, counts)
        return columns[to_device(real, self.device)]

    def per_token(self, per_head: Tensor) -> Tensor:
        """Repeats each of [heads] values once for each of its head's tokens."""
        counts = to_device(self.counts, self.device)
        return per_head.repeat_interleave(counts, output_size=sum(self.counts))

    def row(self, index: int, rows: int) -> "PackedKV":
        """Returns a view of sequence `index`, if this layer stacks `rows` sequences' heads."""
        heads = slice(index * len(self.counts) // rows, (index + 1) * len(self.counts) // rows)
        return PackedKV(self.slots, self.starts[heads], self.counts[heads])

    def without_last(self, tokens: int) -> "PackedKV":
        return self._replace(counts=tuple(count - tokens for count in self.counts))

    def last(self, tokens: int) -> "PackedKV":
        counts = tuple(min(count, tokens) for count in self.counts)
        triples = zip(self.starts, self.counts, counts, strict=True)
        return PackedKV(self.slots, tuple(start + was - now for start, was, now in triples), counts)

    def compact(self) -> "PackedKV":
        """Returns this layer with its heads end to end, in tensors that hold nothing else."""
        held = sum(self.counts)
        parts = self.slots.tensors
        if all(part.untyped_storage().nbytes() == held * part[0].nbytes for part in parts):
            return self
        slots = to_device(ranges(np.array(self.starts), np.array(self.counts)), self.device)
        return self.end_to_end(self.slots.select(slots), self.counts)

    def quantised(self, bits: int | None) -> "PackedKV":
        return self._replace(slots=self.slots.quantised(bits)) if bits else self

    def to(self, device: torch.device) -> "PackedKV":
        return self._replace(slots=self.slots.map(lambda part: part.to(device)))
