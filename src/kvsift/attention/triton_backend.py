"""The backend that uses Triton kernels, for NVIDIA GPUs from Ampere on."""

import torch
from torch import Tensor

from kvsift.attention.backend import AttentionBackend, AttentionMetadata
from kvsift.attention.kernels import decode, rope
from kvsift.attention.kernels.prefill import FlashPrefill
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.slots import SlotFormat


class TritonBackend(AttentionBackend):
    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        return True

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        flash = FlashPrefill(queries, kv, params)
        output = flash.output()
        if received is not None:
            received += flash.received()
        return output

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        return FlashPrefill(queries, kv, params, bounds).output()

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        return FlashPrefill(queries, kv, params).strongest()

    def decode(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        params: AttentionParams,
        metadata: AttentionMetadata,
        layer: int,
    ) -> Tensor:
        inputs, format = metadata.inputs_on(query.device), metadata.format(layer)
        return decode.attend(query, key, value, params, inputs[0], inputs[1 + layer], format)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rope.rotate(query, key, cos, sin)
