"""The backend that uses Triton kernels, for NVIDIA GPUs from Ampere on."""

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend
from kvsift.attention.kernels import decode, rope
from kvsift.attention.kernels.prefill import FlashPrefill
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.slots import SlotFormat


class TritonBackend(AttentionBackend):
    decode = staticmethod(decode.attend)
    rotate = staticmethod(rope.rotate)

    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        return True

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        return FlashPrefill(queries, kv, params).output(received)

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        return FlashPrefill(queries, kv, params, bounds).output()

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        return FlashPrefill(queries, kv, params).strongest()
