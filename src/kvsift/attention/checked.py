"""Chooses each device's attention backend, and checks its kernels against torch on first use."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.cpp_backend import CppBackend
from kvsift.attention.params import AttentionMetadata, AttentionParams, DecodeCall
from kvsift.attention.torch_prefill import is_plain_causal
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.manager import KVCacheManager
from kvsift.cache.slots import KVSlots, SlotFormat
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device
from kvsift.errors import first_line
from kvsift.native.layers import layers

_AMPERE = (8, 0)


@cache
def backend_for(device: torch.device) -> AttentionBackend:
    if device.type == "cpu" and layers():
        return CheckedBackend("C++", CppBackend())
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _AMPERE:
        return TORCH
    try:
        from kvsift.attention.triton_backend import TritonBackend
    except ImportError as error:
        warnings.warn(f"Attending with torch, which is slower: {error}", stacklevel=2)
        return TORCH
    return CheckedBackend("Triton", TritonBackend())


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
        positions = torch.cat([torch.arange(length) for length in lengths])
        kv, bounds = random.new_kv(positions), [0, lengths[0], new - lengths[2], new]
        return [backend.prefill_packed(random.queries(new), kv, random.params(), bounds)]

    def decode(self, backend: AttentionBackend) -> list[Tensor]:
        """Runs two steps of two sequences and a padding row. Also returns what was cached."""
        random, length = _RandomInputs(self), 700
        evicted = [random.evicted_cache(length).quantised(self.bits) for _ in range(2)]
        snapshots = [Snapshot([0] * (length + row), length, [kv]) for row, kv in enumerate(evicted)]
        caches, params, results = KVCacheManager().store(snapshots, [2, 2]), random.params(), []
        for _ in range(2):
            inputs = to_device(AttentionMetadata.describe(caches, 3), self.device)
            call = DecodeCall(*random.tokens(3, 1), params, AttentionMetadata(caches, inputs), 0)
            results.append(backend.decode(call))
            for kv in caches:
                kv.length += 1
        return results + [part for kv in caches for part in kv.gather(0).last(3).dense()]

    def rotate(self, backend: AttentionBackend) -> list[Tensor]:
        random = _RandomInputs(self)
        prompt = backend.rotate(*random.tokens(2, 3)[:2], *random.normal(2, 1, 3, self.key_dim))
        step = backend.rotate(*random.tokens(2, 1)[:2], *random.normal(2, 2, 1, self.key_dim))
        return [*prompt, *step]

    def agree(self, results: list[Tensor], expected: list[Tensor]) -> bool:
        # When it quantises, a kernel may round a number to the neighbouring code.
        tolerance = max(0.5**self.bits / 2 if self.bits else 2e-5, 4 * torch.finfo(self.dtype).eps)
        return all(
            result.shape == right.shape
            and torch.dist(result.float(), right.float()) <= tolerance * right.float().norm()
            for result, right in zip(results, expected, strict=True)
        )

    def _chunk(self) -> tuple[Tensor, DenseKV, AttentionParams]:
        """Returns the arguments for a prefill of new tokens after heads of unequal length."""
        random, length = _RandomInputs(self), 200
        past, (new,) = random.evicted_cache(length), random.counts(1, 150)
        new_kv = random.new_kv(torch.arange(length, length + new))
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
        counts = torch.randint(1, largest + 1, (size,), generator=self._generator, device="cpu")
        return counts.tolist()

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

    def new_kv(self, positions: Tensor) -> DenseKV:
        _, key, value = self.tokens(1, len(positions))
        return DenseKV.of_new_tokens(key, value, positions.to(key.device, torch.int32), key.dtype)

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


class CheckedBackend(AttentionBackend):
    """Runs a backend's kernels. If any fails to build or is wrong, warns and switches to torch."""

    def __init__(self, name: str, kernels: AttentionBackend) -> None:
        self._name, self._kernels = name, kernels
        self._passed: set[tuple[str, KernelCheck]] = set()
        self._methods = vars(type(kernels)).keys()  # Inherited methods need no check.
        self.failed = False

    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        return not self.failed and self._kernels.can_capture(format, dtype)

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        if received is None and is_plain_causal(queries, kv, params):
            return TORCH.prefill(queries, kv, params)  # torch's fused kernel needs no check.
        return self._run_prefill("prefill", queries, kv, params, received)

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        return self._run_prefill("prefill_packed", queries, kv, params, bounds)

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        return self._run_prefill("strongest_attention", queries, kv, params)

    def decode(self, call: DecodeCall) -> Tensor:
        query, key, value, params, metadata, layer = call
        heads, bits = key.shape[1], metadata.format(layer).bits
        check = _check_for(heads, query.shape[1] // heads, query, value, params, bits)
        return self._run("decode", check, call)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        heads = key.shape[1]
        check = _check_for(heads, query.shape[1] // heads, query, key, AttentionParams(1), None)
        return self._run("rotate", check, query, key, cos, sin)

    def _run_prefill(
        self, method: str, queries: Tensor, kv: DenseKV, params: AttentionParams, *others: Any
    ) -> Any:
        # Batching varies the head count, but no prefill kernel is compiled for it, so check with 2.
        check = _check_for(2, queries.shape[1], queries, kv.values, params, None)
        return self._run(method, check, queries, kv, params, *others)

    def _run(self, method: str, check: KernelCheck | None, *arguments: Any) -> Any:
        if method in self._methods and check is not None and not self.failed:
            try:
                if (method, check) not in self._passed:
                    self._verify(method, check)
                return getattr(self._kernels, method)(*arguments)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a driver can raise anything.
                self.failed = True
                warnings.warn(
                    f"Attending with torch, which is slower, since the {self._name} kernel for "
                    f"{method} failed: {first_line(error)}",
                    stacklevel=2,
                )
        return getattr(TORCH, method)(*arguments)

    def _verify(self, method: str, check: KernelCheck) -> None:
        run = getattr(check, method)
        with torch.autocast(check.device.type, enabled=False):
            if not check.agree(run(self._kernels), run(TORCH)):
                raise ArithmeticError("its result differs from torch's")
        self._passed.add((method, check))


def _check_for(
    heads: int, group: int, query: Tensor, value: Tensor, params: AttentionParams, bits: int | None
) -> KernelCheck | None:
    """Returns a call's check, or None for chunked and latent attention, which have no kernel."""
    if params.chunked or not value.shape[-1]:
        return None
    sizes = heads, group, query.shape[-1], value.shape[-1]
    options = params.window, params.softcap, params.sinks is not None, bits
    return KernelCheck(query.device, query.dtype, *sizes, *options)
