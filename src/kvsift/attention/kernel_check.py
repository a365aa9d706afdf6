"""Small random problems, on which a backend is compared with the torch backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend
from kvsift.attention.metadata import AttentionMetadata
from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import DenseKV
from kvsift.cache.manager import KVCacheManager
from kvsift.cache.packed import PackedKV
from kvsift.cache.slots import KVSlots
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device


class Trial(NamedTuple):
    """All that a kernel is built for. Each method returns what a backend gave for it."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    group: int
    key_dim: int
    value_dim: int
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    bits: int | None = None
    seed: int = 0

    def prefill(self, backend: AttentionBackend) -> list[Tensor]:
        queries, kv, params = self._chunk()
        received = torch.ones_like(kv.positions, dtype=torch.float32)
        return [backend.prefill(queries, kv, params, received), received]

    def strongest_attention(self, backend: AttentionBackend) -> list[Tensor]:
        return list(backend.strongest_attention(*self._chunk()))

    def prefill_packed(self, backend: AttentionBackend) -> list[Tensor]:
        draw = _Draw(self)
        lengths = draw.counts(3, 150)
        new = sum(lengths)
        positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        kv = DenseKV.of_new_tokens(*draw.tokens(1, new)[1:], positions.to(self.device), self.dtype)
        bounds = [0, lengths[0], new - lengths[2], new]
        return [backend.prefill_packed(draw.queries(new), kv, draw.params(), bounds)]

    def decode(self, backend: AttentionBackend) -> list[Tensor]:
        """Two steps of two sequences and a padding row, then what the blocks hold."""
        draw, length = _Draw(self), 700
        layers = [draw.held(length).quantised(self.bits) for _ in range(2)]
        snapshots = [
            Snapshot([0] * (length + row), length, [own]) for row, own in enumerate(layers)
        ]
        caches, params, results = KVCacheManager().store(snapshots, [2, 2]), draw.params(), []
        for _ in range(2):
            inputs = to_device(AttentionMetadata.describe(caches, 3), self.device)
            metadata = AttentionMetadata(caches, inputs)
            results.append(backend.decode(*draw.tokens(3, 1), params, metadata, 0))
            for cache in caches:
                cache.length += 1
        return results + [part for cache in caches for part in cache.gather(0).last(3).dense()]

    def rotate(self, backend: AttentionBackend) -> list[Tensor]:
        draw = _Draw(self)
        prompt = backend.rotate(*draw.tokens(2, 3)[:2], *draw.normal(2, 1, 3, self.key_dim))
        step = backend.rotate(*draw.tokens(2, 1)[:2], *draw.normal(2, 2, 1, self.key_dim))
        return [*prompt, *step]

    def agree(self, results: list[Tensor], expected: list[Tensor]) -> bool:
        # A kernel may round a number to the next code.
        tolerance = max(0.5**self.bits / 2 if self.bits else 2e-5, 4 * torch.finfo(self.dtype).eps)
        return all(
            own.shape == other.shape
            and bool((own.float() - other.float()).norm() <= tolerance * other.float().norm())
            for own, other in zip(results, expected, strict=True)
        )

    def _chunk(self) -> tuple[Tensor, DenseKV, AttentionParams]:
        """New tokens after unequal heads."""
        draw, length = _Draw(self), 200
        past, (new,) = draw.held(length), draw.counts(1, 150)
        positions = torch.arange(length, length + new, dtype=torch.int32, device=self.device)
        fresh = DenseKV.of_new_tokens(*draw.tokens(1, new)[1:], positions, self.dtype)
        params = draw.params()._replace(padding=past.padding)
        return draw.queries(new), past.dense().followed_by(fresh), params


class _Draw:
    """With a generator of its own, so that a user's seed gives the same samples."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._generator = trial, torch.Generator().manual_seed(trial.seed)

    def normal(self, *shape: int) -> Tensor:
        numbers = torch.randn(shape, generator=self._generator, device="cpu")
        return numbers.to(self._trial.device, self._trial.dtype)

    def counts(self, size: int, most: int) -> list[int]:
        return torch.randint(1, most + 1, (size,), generator=self._generator, device="cpu").tolist()

    def params(self) -> AttentionParams:
        trial = self._trial
        sinks = self.normal(trial.heads * trial.group) + 2 if trial.sinks else None
        return AttentionParams(trial.key_dim**-0.5, trial.window, trial.softcap, sinks)

    def tokens(self, rows: int, new: int) -> tuple[Tensor, Tensor, Tensor]:
        """A query, key and value, strided as a model gives them: [rows, heads, new, dim]"""
        _, _, heads, group, key_dim, value_dim, *_ = self._trial
        sizes = (heads * group, key_dim), (heads, key_dim), (heads, value_dim)
        query, key, value = (self.normal(rows, new, *size).transpose(1, 2) for size in sizes)
        return query, key, value

    def queries(self, new: int) -> Tensor:
        return self.tokens(1, new)[0][0].unflatten(0, (self._trial.heads, -1))

    def held(self, length: int) -> PackedKV:
        """Each head has kept its own number of `length` tokens."""
        trial, counts = self._trial, self.counts(self._trial.heads, length)
        orders = (torch.randperm(length, generator=self._generator, device="cpu") for _ in counts)
        kept = [order[:count].sort().values for order, count in zip(orders, counts, strict=True)]
        keys, values = (self.normal(sum(counts), dim) for dim in (trial.key_dim, trial.value_dim))
        slots = KVSlots(keys, values, torch.cat(kept).to(trial.device, torch.int32))
        return PackedKV.end_to_end(slots, tuple(counts))
