"""Two ways to attend from a chunk to unequal heads: our kernel, and torch's varlen flash."""

from itertools import accumulate

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench
from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.transfer import to_device


def varlen_flash(queries: Tensor, kv: DenseKV, params: AttentionParams) -> Tensor:
    """`AttentionBackend.prefill`, with each KV head as a sequence that has one KV head."""
    heads, _, new, _ = queries.shape
    counts = [kv.tokens - skipped for skipped in params.padding]
    keys, values = (
        torch.cat([own[-count:] for own, count in zip(part, counts, strict=True)])[:, None]
        for part in (kv.keys, kv.values)
    )
    bounds = [list(accumulate(own, initial=0)) for own in ([new] * heads, counts)]
    output = torch.ops.aten._flash_attention_forward(
        queries.transpose(1, 2).flatten(0, 1),
        keys,
        values,
        *to_device(bounds, queries.device, torch.int32),
        new,
        max(counts),
        dropout_p=0.0,
        is_causal=True,  # Aligned to each sequence's end.
        return_debug_mask=False,
        scale=params.scale,
    )[0]
    return output.unflatten(0, (heads, new)).transpose(0, 1).contiguous()


def triton_against_varlen_flash(bench: Bench) -> dict[str, float]:
    held, new, dim = [64, 96, 128, 200, 256, 400, 904, 2048], 4096, 128
    tokens = max(held) + new
    keys, values = torch.randn(2, len(held), tokens, dim).to(bench.device, torch.bfloat16)
    positions = torch.arange(tokens, dtype=torch.int32, device=bench.device).repeat(len(held), 1)
    call = (
        torch.randn(new, len(held), 4, dim).to(bench.device, torch.bfloat16).permute(1, 2, 0, 3),
        DenseKV(keys, values, positions),
        AttentionParams(dim**-0.5, padding=tuple(max(held) - count for count in held)),
    )
    ours = backend_for(bench.device).prefill
    torch.testing.assert_close(ours(*call), varlen_flash(*call), atol=2e-2, rtol=2e-2)
    seconds = [
        bench.seconds(lambda own=own: [own(*call) for _ in range(32)])  # type: ignore[misc]
        for own in (ours, varlen_flash)
    ]
    return {"ratio": seconds[0] / seconds[1], "triton_ms": seconds[0] / 32 * 1000}
