"""8-bit keys and values: int8 codes, and an int8 exponent for each vector's scale."""

import torch
from torch import Tensor

STEPS_PER_OCTAVE = 6
OCTAVE_OFFSET = 7  # A vector's largest number may then be from 4e-7 to 2e6.
# A shade over 127, so that a vector decoded to bfloat16 is given the same scale again.
LARGEST_CODE = 127.45


def encode(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """[..., dim] -> [..., dim] codes and [...] exponents."""
    exact = vectors.float()
    octaves = (exact.abs().amax(dim=-1) / LARGEST_CODE).log2() + OCTAVE_OFFSET
    exponents = (octaves * STEPS_PER_OCTAVE).ceil().clamp(-128, 127)
    codes = (exact / _scales(exponents)).round().clamp(-127, 127)
    return codes.to(torch.int8), exponents.to(torch.int8)


def decode(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * _scales(exponents.float())).to(dtype)


def _scales(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents / STEPS_PER_OCTAVE - OCTAVE_OFFSET)[..., None]
