"""The kernels of `layers.cpp`, over contiguous float32 tensors."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import first_line
from kvsift.native.build import Kernel, compiler, library

MOST_ROWS = 16
"""For more, torch's own linear layer is faster."""
WIDTH_MULTIPLE = 16


class Layers(NamedTuple):
    linear_kernel: Kernel
    norm_kernel: Kernel
    rotation_kernel: Kernel

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, width = weight.shape
        result = inputs.new_empty((*inputs.shape[:-1], outputs))
        sizes = inputs.numel() // width, outputs, width, torch.get_num_threads()
        self.linear_kernel((inputs, weight, bias, result), *sizes)
        return result

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, width = torch.empty_like(inputs), weight.numel()
        self.norm_kernel((inputs, weight, result), inputs.numel() // width, width, epsilon)
        return result

    def rotate(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """vectors is [rows, heads, 1, dim], and cos and sin are [rows, 1, dim]."""
        (rows, heads, _, dim), result = vectors.shape, torch.empty_like(vectors)
        self.rotation_kernel((vectors, cos, sin, result), rows, heads, dim)
        return result


@cache
def layers() -> Layers | None:
    """None without a compiler, or after a warning that they do not build or differ from torch."""
    if compiler() is None:
        return None
    try:
        built = library("layers.cpp", {})
        own = Layers(
            Kernel(built.linear, 4, 4), Kernel(built.rms_norm, 3, 2, 1), Kernel(built.rotate, 4, 3)
        )
    except (OSError, RuntimeError) as error:
        cause = first_line(error)
    else:
        if _agree(own):
            return own
        cause = "their results differ from torch's"
    warnings.warn(f"Decoding without C++ kernels, which is slower: {cause}", stacklevel=2)
    return None


def _agree(own: Layers) -> bool:
    numbers = torch.linspace(0, 999, 7 * 48, device="cpu", dtype=torch.float32).sin().view(7, 48)
    bias = numbers[0, :7]
    with torch.autocast("cpu", enabled=False):
        pairs = [
            (own.linear(numbers, numbers, bias), F.linear(numbers, numbers, bias)),
            (own.rms_norm(numbers, numbers[1], 0.1), F.rms_norm(numbers, [48], numbers[1], 0.1)),
        ]
    return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)
