"""One fused call in place of the many small operators of a norm, where the two are seen to agree.

In a decode step those operators cost more to launch than to run.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvsift.models.patches import Patch
from kvsift.native.layers import layers


def fused_norms(model: nn.Module) -> Iterator[Patch]:
    agrees: dict[tuple[type, float, int], bool] = {}
    for module in model.modules():
        epsilon = getattr(module, "variance_epsilon", None)
        if not (isinstance(epsilon, float) and _is_plain_norm(module)):
            continue
        kind = type(module), epsilon, len(module.weight)  # type: ignore[arg-type]
        if kind not in agrees:
            agrees[kind] = _agrees(module, epsilon)
        if agrees[kind]:
            yield module, "forward", partial(_rms_norm, module, epsilon)


def _is_plain_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return (
        type(module).__name__.endswith("RMSNorm")
        and "forward" not in vars(module)
        and type(weight) is nn.Parameter
        and weight.ndim == 1
        and weight.is_contiguous()
        and (weight.is_cuda or (weight.is_cpu and weight.dtype == torch.float32))
    )


def _rms_norm(module: nn.Module, epsilon: float, hidden: Tensor, *more: Tensor) -> Tensor:
    weight = vars(module)["_parameters"]["weight"]
    if more or hidden.dtype != weight.dtype:
        return type(module).forward(module, hidden, *more)
    if hidden.is_cpu and hidden.shape[-1:] == weight.shape and (kernels := layers()):
        return kernels.rms_norm(hidden.contiguous(), weight, epsilon)
    return F.rms_norm(hidden, weight.shape, weight, epsilon)


def _agrees(module: nn.Module, epsilon: float) -> bool:
    """Families differ: some add 1 to the weight, and some normalise in groups."""
    weight = module.get_parameter("weight")
    sample = torch.linspace(-1, 3, 2 * len(weight), device=weight.device).view(1, 2, -1)
    sample = sample.to(weight.dtype)
    try:
        own = type(module).forward(module, sample)
    except TypeError:  # It takes a gate too.
        return False
    fused, tolerance = _rms_norm(module, epsilon, sample), 4 * torch.finfo(weight.dtype).eps
    return own.dtype == fused.dtype and torch.allclose(own, fused, rtol=tolerance, atol=1e-6)
