"""Small random problems, on which a backend is compared with the torch backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend, AttentionMetadata
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.manager import KVCacheManager
from kvsift.cache.slots import KVSlots
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device


class KernelCheck(NamedTuple):
    """A random problem with the settings that a kernel is compiled for.

    Each method runs the backend's method of the same name, and returns the tensors to compare.
    """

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
        random = _RandomInputs(self)
        lengths = random.counts(3, 150)
        new = sum(lengths)
        positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
        kv = DenseKV.of_new_tokens(
            *random.tokens(1, new)[1:], positions.to(self.device), self.dtype
        )
        bounds = [0, lengths[0], new - lengths[2], new]
        return [backend.prefill_packed(random.queries(new), kv, random.params(), bounds)]

    def decode(self, backend: AttentionBackend) -> list[Tensor]:
        """Runs two steps of two sequences and a padding row. Also returns what was cached."""
        random, length = _RandomInputs(self), 700
        layers = [random.evicted_cache(length).quantised(self.bits) for _ in range(2)]
        snapshots = [
            Snapshot([0] * (length + row), length, [layer]) for row, layer in enumerate(layers)
        ]
        caches, params, results = KVCacheManager().store(snapshots, [2, 2]), random.params(), []
        for _ in range(2):
            inputs = to_device(AttentionMetadata.describe(caches, 3), self.device)
            metadata = AttentionMetadata(caches, inputs)
            results.append(backend.decode(*random.tokens(3, 1), params, metadata, 0))
            for cache in caches:
                cache.length += 1
        return results + [part for cache in caches for part in cache.gather(0).last(3).dense()]

    def rotate(self, backend: AttentionBackend) -> list[Tensor]:
        random = _RandomInputs(self)
        prompt = backend.rotate(*random.tokens(2, 3)[:2], *random.normal(2, 1, 3, self.key_dim))
        step = backend.rotate(*random.tokens(2, 1)[:2], *random.normal(2, 2, 1, self.key_dim))
        return [*prompt, *step]

    def agree(self, results: list[Tensor], expected: list[Tensor]) -> bool:
        # When it quantises, a kernel may round a number to the neighbouring code.
        tolerance = max(0.5**self.bits / 2 if self.bits else 2e-5, 4 * torch.finfo(self.dtype).eps)
        return all(
            result.shape == reference.shape
            and bool(
                (result.float() - reference.float()).norm() <= tolerance * reference.float().norm()
            )
            for result, reference in zip(results, expected, strict=True)
        )

    def _chunk(self) -> tuple[Tensor, DenseKV, AttentionParams]:
        """Returns the arguments for a prefill of new tokens after heads of unequal length."""
        random, length = _RandomInputs(self), 200
        past, (new,) = random.evicted_cache(length), random.counts(1, 150)
        positions = torch.arange(length, length + new, dtype=torch.int32, device=self.device)
        new_kv = DenseKV.of_new_tokens(*random.tokens(1, new)[1:], positions, self.dtype)
        params = random.params()._replace(padding=past.padding)
        return random.queries(new), past.dense().followed_by(new_kv), params


class _RandomInputs:
    """Draws a check's inputs from a private generator, which leaves the user's seed alone."""

    def __init__(self, check: KernelCheck) -> None:
        self._check, self._generator = check, torch.Generator().manual_seed(check.seed)

    def normal(self, *shape: int) -> Tensor:
        numbers = torch.randn(shape, generator=self._generator, device="cpu")
        return numbers.to(self._check.device, self._check.dtype)

    def counts(self, size: int, largest: int) -> list[int]:
        return torch.randint(
            1, largest + 1, (size,), generator=self._generator, device="cpu"
        ).tolist()

    def params(self) -> AttentionParams:
        check = self._check
        sinks = self.normal(check.heads * check.group) + 2 if check.sinks else None
        return AttentionParams(check.key_dim**-0.5, check.window, check.softcap, sinks)

    def tokens(self, rows: int, new: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a query, key and value, [rows, heads, new, dim], strided as a model's are."""
        _, _, heads, group, key_dim, value_dim, *_ = self._check
        sizes = (heads * group, key_dim), (heads, key_dim), (heads, value_dim)
        query, key, value = (self.normal(rows, new, *size).transpose(1, 2) for size in sizes)
        return query, key, value

    def queries(self, new: int) -> Tensor:
        return self.tokens(1, new)[0][0].unflatten(0, (self._check.heads, -1))

    def evicted_cache(self, length: int) -> PackedKV:
        """Returns a layer in which each head kept a random subset of `length` tokens."""
        check, counts = self._check, self.counts(self._check.heads, length)
        orders = (torch.randperm(length, generator=self._generator, device="cpu") for _ in counts)
        kept = [order[:count].sort().values for order, count in zip(orders, counts, strict=True)]
        keys, values = (self.normal(sum(counts), dim) for dim in (check.key_dim, check.value_dim))
        slots = KVSlots(keys, values, torch.cat(kept).to(check.device, torch.int32))
        return PackedKV.end_to_end(slots, tuple(counts))
