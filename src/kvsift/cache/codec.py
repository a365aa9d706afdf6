"""Keys and values in 8 bits: a vector's codes, then one byte for its scale.

With the scale inside the vector, storage moves it as it would any other.
"""

import torch
from torch import Tensor

from kvsift.cache.packed import PackedKV

_STEPS_PER_OCTAVE = 6
_OFFSET = 7  # Octaves. A vector's largest number may then be from 4e-7 to 2e6.
# A shade over 127, so that a vector restored in bfloat16 gets the same scale again.
_LARGEST_CODE = 127.45


def encoded(vectors: Tensor) -> Tensor:
    """[..., dim] -> [..., dim + 1], int8"""
    exact = vectors.float()
    octaves = (exact.abs().amax(dim=-1, keepdim=True) / _LARGEST_CODE).log2() + _OFFSET
    exponent = (octaves * _STEPS_PER_OCTAVE).ceil().clamp(-128, 127)
    codes = (exact / _scale(exponent)).round().clamp(-127, 127)
    return torch.cat([codes, exponent], dim=-1).to(torch.int8)


def restored(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Vectors that were never encoded pass through."""
    if stored.dtype != torch.int8:
        return stored
    return (stored[..., :-1] * _scale(stored[..., -1:].float())).to(dtype)


def encoded_lanes(lanes: PackedKV) -> PackedKV:
    pool = lanes.pool
    return lanes._replace(pool=pool._replace(keys=encoded(pool.keys), values=encoded(pool.values)))


def _scale(exponent: Tensor) -> Tensor:
    return torch.exp2(exponent / _STEPS_PER_OCTAVE - _OFFSET)
