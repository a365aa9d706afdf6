"""The attention backend interface, and its reference implementation in torch."""

from itertools import pairwise

import torch
from torch import Tensor

from kvsift.attention import torch_decode, torch_prefill
from kvsift.attention.params import AttentionParams, DecodeCall
from kvsift.cache.layer import DenseKV
from kvsift.cache.slots import SlotFormat
from kvsift.native.build import recording


class AttentionBackend:
    """Attention in torch, for any device. A subclass overrides what its kernels do faster.

    In prefill, queries are [heads, group, new, dim], and belong to the last `new` columns of `kv`.
    Logits are formed in float32, and no tokens x tokens matrix is held.
    """

    def can_capture(self, format: SlotFormat, dtype: torch.dtype) -> bool:
        """Returns whether a graph can replay `decode`, which must then read no Python state."""
        return False

    def prefill(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None = None
    ) -> Tensor:
        """Attends causally from the new tokens to `kv`. Returns [new, heads, group, dim].

        Each key's attention, summed over the queries and averaged over a group, is added to the
        [heads, tokens] `received`, if given.
        """
        return torch_prefill.attend(queries, kv.with_values, params, received)

    def prefill_packed(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int]
    ) -> Tensor:
        """Prefills whole prompts that are packed end to end. `bounds` are their offsets."""
        outputs = [
            torch_prefill.attend(queries[:, :, start:stop], kv.span(start, stop), params, None)
            for start, stop in pairwise(bounds)
        ]
        return torch.cat(outputs)

    def strongest_attention(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Returns the largest attention weight that each key gets, and the sum of their squares.

        Both are [heads, tokens]. A new token counts once, with the largest weight in its group.
        """
        return torch_prefill.strongest_attention(queries, kv, params)

    def decode(self, call: DecodeCall) -> Tensor:
        """Writes each row's new token to its blocks, then attends to them.

        Returns [rows, 1, query heads, dim], zero in padding rows.
        """
        if recording.tape is not None:
            raise RuntimeError("The torch backend cannot be replayed.")
        return torch_decode.attend(call)

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Applies the rotary embedding that pairs the two halves of a vector, as in Llama.

        query and key are [rows, heads, new, dim], and cos and sin are [rows or 1, new, dim].
        """

        def rotated(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, dim=-1)
            return vectors * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

        return rotated(query), rotated(key)


TORCH = AttentionBackend()
