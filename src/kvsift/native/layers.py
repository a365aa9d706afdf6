"""Python wrappers for the kernels of `layers.cpp`, which take contiguous float32 tensors."""

import ctypes
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvsift.native.build import Kernel, checked, compiler, library

MOST_ROWS = 16
"""With more rows than this, torch's linear layer is faster than the kernel."""
WIDTH_MULTIPLE = 16
_ELEMENTWISE = ("add", "multiply", "silu")


def is_dense_float32(value: object) -> bool:
    """Returns whether a kernel can read `value` through its pointer."""
    if type(value) is Tensor or type(value) is nn.Parameter:
        return value.dtype is torch.float32 and value.is_cpu and value.is_contiguous()
    return False


class Layers:
    def __init__(self, built: ctypes.CDLL) -> None:
        self._linear, self._rotate = Kernel(built.linear, 4, 4), Kernel(built.rotate, 4, 3)
        self._rms_norm = Kernel(built.rms_norm, 3, 2, 1)
        self._elementwise = {name: Kernel(built[name], 3, 1) for name in _ELEMENTWISE}
        self.run_all = built.run_all

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        outputs, width = weight.shape
        result = inputs.new_empty((*inputs.shape[:-1], outputs))
        sizes = inputs.numel() // width, outputs, width, torch.get_num_threads()
        self._linear((inputs, weight, bias, result), *sizes)
        return result

    def rms_norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, width = torch.empty_like(inputs), weight.numel()
        self._rms_norm((inputs, weight, result), inputs.numel() // width, width, epsilon)
        return result

    def rotate(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Applies RoPE to [rows, heads, 1, dim] vectors. cos and sin are [rows, 1, dim]."""
        (rows, heads, _, dim), result = vectors.shape, torch.empty_like(vectors)
        self._rotate((vectors, cos, sin, result), rows, heads, dim)
        return result

    def elementwise(self, name: str, first: Tensor, second: Tensor | None = None) -> Tensor:
        result = torch.empty_like(first)
        self._elementwise[name]((first, second, result), first.numel())
        return result


@cache
def layers() -> Layers | None:
    """Returns the kernels, or None if there is no compiler or (with a warning) they are faulty."""
    if compiler() is None:
        return None
    return checked(lambda: Layers(library("layers.cpp", {})), _agree_with_torch, "Decoding")


def _agree_with_torch(kernels: Layers) -> bool:
    sample = torch.linspace(0, 999, 7 * 48, device="cpu", dtype=torch.float32).sin().view(7, 48)
    bias, weight = sample[0, :7], sample[1]
    with torch.autocast("cpu", enabled=False):
        pairs = [
            (kernels.linear(sample, sample, bias), F.linear(sample, sample, bias)),
            (kernels.rms_norm(sample, weight, 0.1), F.rms_norm(sample, [48], weight, 0.1)),
            (kernels.elementwise("silu", sample), F.silu(sample)),
        ]
    return all(torch.allclose(*pair, atol=1e-4) for pair in pairs)
