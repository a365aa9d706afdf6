"""Helpers for the Triton kernels. Logits are float32 and scaled by log2(e), for use with exp2."""

from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_LOGIT = tl.constexpr(-1e30)  # It is finite, so that a wholly masked tile gives no NaN.


@triton.constexpr_function
def padded(size: int) -> int:
    """Rounds `size` up to one that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(size))


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **kw: Any) -> None:
    """Launches on the device of `first`, which under `device_map` may not be the current one."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **({"enable_fp_fusion": True} | kw))


@triton.jit
def load_rows(starts, present, DIM: tl.constexpr):
    """Loads from [rows] pointers, with zeros as padding past DIM and in rows not `present`."""
    dims = tl.arange(0, padded(DIM))[None, :]
    return tl.load(starts[:, None] + dims, mask=present[:, None] & (dims < DIM), other=0)


@triton.jit
def store_rows(starts, rows, present, DIM: tl.constexpr):
    dims = tl.arange(0, rows.shape[1])[None, :]
    tl.store(starts[:, None] + dims, rows, mask=present[:, None] & (dims < DIM))


@triton.jit
def to_logits(products, scale, SOFTCAP: tl.constexpr):
    if SOFTCAP is None:
        return products * (scale * LOG2_E)
    else:
        # Triton has tanh only in a vendor's library. tanh(x) = 2 sigmoid(2x) - 1
        return (2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)


@triton.jit
def product(left, right, accumulator=None):
    """Multiplies in full float32. By default Triton rounds float32 operands to TF32."""
    return tl.dot(left, right, accumulator, input_precision="ieee")


@triton.jit
def online_softmax(logits, values, row_max, total, accumulator):
    """Adds [queries, keys] logits and [keys, dim] values to each query's running softmax."""
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
    accumulator = product(weights.to(values.dtype), values, accumulator * decay[:, None])
    return new_max, total * decay + tl.sum(weights, 1), accumulator
