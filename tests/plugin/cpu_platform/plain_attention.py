"""Paged attention in torch, over the layout of vLLM's FlashAttention and Triton backends."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args):
        super().__init__(*args)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Impl(AttentionImpl):
    def __init__(self, num_heads, head_size, scale, *_, **__):
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale

    def do_kv_cache_update(self, layer, key, value, kv_cache, slots):
        size, real = kv_cache.shape[2], slots >= 0
        joined = torch.cat([key, value], dim=-1)[: len(slots)]
        kv_cache[slots[real] // size, :, slots[real] % size] = joined[real]

    def forward(self, layer, query, key, value, kv_cache, step, output, **_):
        output.zero_()
        for row in range(step.num_reqs if step else 0):
            (start, stop), length = step.query_start_loc[row : row + 2], int(step.seq_lens[row])
            blocks = step.block_table_tensor[row, : -(-length // kv_cache.shape[2])]
            held = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            mask = torch.ones(stop - start, length).tril(length - int(stop - start)).bool()
            output[start:stop] = F.scaled_dot_product_attention(
                query[start:stop].transpose(0, 1),
                *held.chunk(2, dim=-1),
                mask,
                scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output


class Backend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float32]
    forward_includes_kv_cache_update = False

    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: Impl)
    get_builder_cls = staticmethod(lambda: Builder)
