"""Flat KV storage. A slot holds one token's key, value and position for one KV head."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.codec import bits_of, decode, encode


class SlotFormat(NamedTuple):
    """Layers with the same format share a block pool."""

    device: torch.device
    dtype: torch.dtype
    """For quantised slots, this is the dtype of the codes."""
    key_dim: int
    value_dim: int

    @property
    def bits(self) -> int | None:
        """The bits of each code, or None if the slots are not quantised."""
        return bits_of(self.dtype)

    @property
    def packing(self) -> int:
        """How many numbers one stored element holds."""
        return 2 if self.bits == 4 else 1

    @property
    def kv_bytes(self) -> int:
        """The bytes of one slot's key and value, with their scales."""
        elements = (self.key_dim + self.value_dim) // self.packing
        return elements * self.dtype.itemsize + (2 if self.bits else 0)

    def empty(self, count: int) -> "KVSlots":
        def tensor(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.empty(count, *width, dtype=dtype, device=self.device)

        keys = tensor(self.dtype, self.key_dim // self.packing)
        values = tensor(self.dtype, self.value_dim // self.packing)
        scales = tensor(torch.int8, 2) if self.bits else None
        return KVSlots(keys, values, tensor(torch.int32), scales)


class KVSlots(NamedTuple):
    keys: Tensor  # [slots, dim]
    values: Tensor  # [slots, dim]
    positions: Tensor  # [slots], int32
    scales: Tensor | None = None  # [slots, 2], int8: a quantised key's and value's exponents

    @property
    def format(self) -> SlotFormat:
        keys, packing = self.keys, 2 if bits_of(self.keys.dtype) == 4 else 1
        key_dim, value_dim = keys.shape[-1] * packing, self.values.shape[-1] * packing
        return SlotFormat(keys.device, keys.dtype, key_dim, value_dim)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def map(self, function: Callable[[Tensor], Tensor]) -> "KVSlots":
        return KVSlots(*map(function, self.tensors))

    def select(self, indices: Tensor) -> "KVSlots":
        return self.map(lambda tensor: tensor.index_select(0, indices))

    def write(self, indices: Tensor, source: "KVSlots") -> None:
        for target, new in zip(self.tensors, source.tensors, strict=True):
            target.index_copy_(0, indices, new)

    def quantised(self, bits: int) -> "KVSlots":
        keys, key_scales = encode(self.keys, bits)
        values, value_scales = encode(self.values, bits)
        return KVSlots(keys, values, self.positions, torch.stack([key_scales, value_scales], -1))

    def dequantised(self, dtype: torch.dtype) -> "KVSlots":
        """Returns the slots decoded to `dtype`, or unchanged if they are not quantised."""
        if self.scales is None:
            return self
        keys = decode(self.keys, self.scales[..., 0], dtype)
        return KVSlots(keys, decode(self.values, self.scales[..., 1], dtype), self.positions)
