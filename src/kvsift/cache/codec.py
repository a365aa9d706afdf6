"""Quantises each key or value to integer codes, and an int8 exponent for its scale.

8-bit codes are int8. 4-bit codes are packed two to a uint8, with a vector's first half in the low
bits, and code c stands for c - 7.5. They encode the vector's Hadamard transform, which spreads a
key's few large dimensions over all of them (as in QuaRot, Ashkboos et al., 2024).
"""

from functools import cache

import torch
from torch import Tensor

STEPS_PER_OCTAVE = 6
OCTAVE_OFFSET = 7  # In 8 bits, a vector's largest number may then be from 4e-7 to 2e6.
# With these limits, encoding a decoded vector gives the same scale again, even in bfloat16.
LARGEST_CODE = {8: 127.45, 4: 7.95}


def bits_of(dtype: torch.dtype) -> int | None:
    return 8 if dtype == torch.int8 else 4 if dtype == torch.uint8 else None


def encode(vectors: Tensor, bits: int = 8) -> tuple[Tensor, Tensor]:
    """Returns [..., dim * bits / 8] codes and [...] exponents for [..., dim] vectors."""
    if not vectors.shape[-1]:
        codes = vectors.to(torch.int8 if bits == 8 else torch.uint8)
        return codes, vectors.new_zeros(vectors.shape[:-1], dtype=torch.int8)
    exact = hadamard(vectors) if bits == 4 else vectors.float()
    octaves = (exact.abs().amax(dim=-1) / LARGEST_CODE[bits]).log2() + OCTAVE_OFFSET
    exponents = (octaves * STEPS_PER_OCTAVE).ceil().clamp(-128, 127)
    steps = exact / _scales(exponents)
    if bits == 8:
        return steps.round().clamp(-127, 127).to(torch.int8), exponents.to(torch.int8)
    low, high = (steps + 8).clamp(0, 15).to(torch.uint8).chunk(2, dim=-1)
    return low | (high << 4), exponents.to(torch.int8)


def decode(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    if bits_of(codes.dtype) == 4 and codes.shape[-1]:
        codes = hadamard(torch.cat([codes & 15, codes >> 4], dim=-1).float() - 7.5)
    return (codes * _scales(exponents.float())).to(dtype)


def hadamard(vectors: Tensor) -> Tensor:
    """Returns the float32 Hadamard transform, which keeps dot products and is its own inverse."""
    dim = vectors.shape[-1]
    size = dim & -dim  # The largest power of 2 that divides `dim`.
    with torch.autocast(vectors.device.type, enabled=False):
        groups = vectors.float().unflatten(-1, (-1, size))
        return (groups @ _matrix(size, vectors.device)).flatten(-2)


@cache
def _matrix(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / size**0.5


def _scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents / STEPS_PER_OCTAVE - OCTAVE_OFFSET)[..., None]
