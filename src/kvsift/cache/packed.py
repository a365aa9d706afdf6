"""One layer of one sequence, as it is stored: each head's lane at its own length."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.dense import HOLE, DenseKV


class Pool(NamedTuple):
    keys: Tensor  # [slots, dim]
    values: Tensor  # [slots, dim]
    positions: Tensor  # [slots], int32


class PackedKV(NamedTuple):
    pool: Pool
    starts: tuple[int, ...]
    counts: tuple[int, ...]

    @classmethod
    def of(cls, entries: DenseKV, counts: tuple[int, ...]) -> "PackedKV":
        """`counts` leaves out each head's holes."""
        starts = tuple((head + 1) * entries.tokens - count for head, count in enumerate(counts))
        return cls(Pool(*(part.flatten(0, 1) for part in entries)), starts, counts)

    @property
    def longest(self) -> int:
        return max(self.counts)

    @property
    def ragged(self) -> bool:
        return min(self.counts) < self.longest

    @property
    def kv_bytes(self) -> int:
        """Of the tokens held, whatever else lies in the pool."""
        return sum(self.counts) * (self.pool.keys[0].nbytes + self.pool.values[0].nbytes)

    def entries(self) -> DenseKV:
        """A view where the lanes are equal, and otherwise a copy with holes."""
        if (view := self._view()) is not None:
            return view
        order = torch.arange(self.longest, device=self._device)
        slots = self._origins() + order
        holes = slots < self._column(self.starts)
        keys, values, positions = (part[slots.clamp(min=0)] for part in self.pool)
        return DenseKV(
            keys.masked_fill_(holes[..., None], 0),
            values.masked_fill_(holes[..., None], 0),
            positions.masked_fill_(holes, HOLE),
        )

    def without_last(self, tokens: int) -> "PackedKV":
        return self._replace(counts=tuple(count - tokens for count in self.counts))

    def last(self, tokens: int) -> "PackedKV":
        counts = tuple(min(count, tokens) for count in self.counts)
        triples = zip(self.starts, self.counts, counts, strict=True)
        return PackedKV(self.pool, tuple(start + was - now for start, was, now in triples), counts)

    def take(self, indices: Tensor) -> "PackedKV":
        """A copy of the slots at [heads, kept] indices into `entries`. A negative one is a hole."""
        indices = indices.to(self._device)
        real = indices >= 0
        return self._packed((self._origins() + indices)[real], tuple(real.sum(dim=1).tolist()))

    def compact(self) -> "PackedKV":
        """Lets go of any larger tensors that these are views of."""
        held = sum(self.counts)
        if all(part.untyped_storage().nbytes() == held * part[0].nbytes for part in self.pool):
            return self
        return self._packed(self._slots(), self.counts)

    def fill(self, source: "PackedKV") -> None:
        """Write over these with lanes of the same counts."""
        own, theirs = self._view(), source._view()
        if own is not None and theirs is not None:
            for target, part in zip(own, theirs, strict=True):
                target.copy_(part)
            return
        to, taken = self._slots(), source._slots()
        for target, part in zip(self.pool, source.pool, strict=True):
            target.index_copy_(0, to, part.index_select(0, taken))

    def to(self, device: torch.device) -> "PackedKV":
        return self._replace(pool=Pool(*(part.to(device) for part in self.pool)))

    @property
    def _device(self) -> torch.device:
        return self.pool.keys.device

    def _column(self, numbers: tuple[int, ...]) -> Tensor:
        return torch.tensor(numbers, device=self._device)[:, None]

    def _origins(self) -> Tensor:
        """[heads, 1]: where each lane would start if it were as long as the longest."""
        return self._column(self.starts) + self._column(self.counts) - self.longest

    def _slots(self) -> Tensor:
        counts = torch.tensor(self.counts)
        gaps = torch.tensor(self.starts) - (counts.cumsum(0) - counts)
        return (gaps.repeat_interleave(counts) + torch.arange(sum(self.counts))).to(self._device)

    def _packed(self, slots: Tensor, counts: tuple[int, ...]) -> "PackedKV":
        pool = Pool(*(part.index_select(0, slots) for part in self.pool))
        return PackedKV(pool, tuple(accumulate(counts[:-1], initial=0)), counts)

    def _view(self) -> DenseKV | None:
        strides = {later - earlier for earlier, later in pairwise(self.starts)} or {1}
        if self.ragged or len(strides) > 1:
            return None
        shape, stride = (len(self.starts), self.longest), strides.pop()

        def lanes_of(part: Tensor) -> Tensor:
            steps = stride * part.stride(0), *part.stride()
            return part[self.starts[0] :].as_strided((*shape, *part.shape[1:]), steps)

        return DenseKV(*map(lanes_of, self.pool))
