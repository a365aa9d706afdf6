"""Linear layers whose weights and inputs are rounded to 16-bit integers, for a CPU with AVX2."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from kvsift.errors import KvsiftError, first_line
from kvsift.native.build import Kernel, compiler, library

_PANEL = 16  # The weights of this many output features are interleaved.
_MAX_NORM = 46_000  # This bounds the L2 norm of a row of codes. Its square is under 2**31.


def require_int16(device: torch.device | None, dtype: torch.dtype) -> None:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (has_avx2 and compiler() and device and device.type == "cpu" and dtype == torch.float32):
        raise KvsiftError(
            "--quantize int16 needs Linux, a C++ compiler, and float32 on a CPU with AVX2."
        )
    try:
        _kernels()
    except (OSError, RuntimeError) as error:
        raise KvsiftError(f"Cannot build --quantize int16: {first_line(error)}") from error


def convertible(model: nn.Module) -> list[nn.Linear]:
    linears = (module for module in model.modules() if type(module) is nn.Linear)
    return [m for m in linears if m.in_features % _PANEL == m.out_features % _PANEL == 0]


class Int16Linear(nn.Linear):
    """A linear layer in int16. It has no `weight`, so code that bypasses `forward` fails loudly."""

    panels: Tensor  # [outputs / 16, width / 2, 16, 2], int16
    scales: Tensor  # [outputs]

    @classmethod
    def convert(cls, module: nn.Linear) -> None:
        codes, scales = _quantised(module.weight.detach())
        panels = codes.view(-1, _PANEL, module.in_features // 2, 2).transpose(1, 2).contiguous()
        del module.weight
        module.panels = nn.Parameter(panels, requires_grad=False)
        module.scales = nn.Parameter(scales, requires_grad=False)
        module.__class__ = cls

    def forward(self, input: Tensor) -> Tensor:
        codes, scales = _quantised(input)
        result = scales.new_empty((*input.shape[:-1], self.out_features))
        sizes = len(scales), self.out_features, self.in_features, torch.get_num_threads()
        _kernels()[1]((codes, scales, self.panels, self.scales, result), *sizes)
        bias: Any = self.bias
        return result if bias is None else result + bias


def _quantised(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds [..., width] numbers to [rows, width] codes, and returns those and [rows] scales."""
    rows = numbers.reshape(-1, numbers.shape[-1]).float().contiguous()
    codes, scales = torch.empty_like(rows, dtype=torch.int16), rows.new_empty(len(rows))
    _kernels()[0]((rows, codes, scales), *rows.shape, torch.get_num_threads())
    return codes, scales


@cache
def _kernels() -> tuple[Kernel, Kernel]:
    built = library("int16.cpp", {"MAX_NORM": f"{_MAX_NORM}.0f"})
    return Kernel(built.quantise, 3, 3), Kernel(built.linear, 5, 4)
