"""Which backend attends on a device."""

from functools import cache

import torch

from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.checked import CheckedBackend
from kvsift.attention.cpp_backend import CppBackend

_AMPERE = (8, 0)


def backend_for(device: torch.device, compile: bool = False) -> AttentionBackend:
    """`compile` lets a CPU use the C++ compiler."""
    return _kernels_for(device) if compile or device.type == "cuda" else TORCH


@cache
def _kernels_for(device: torch.device) -> AttentionBackend:
    if device.type == "cpu":
        return CheckedBackend("C++", CppBackend)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE:
        return CheckedBackend("Triton", _triton, capturable=True)
    return TORCH


def _triton() -> AttentionBackend:
    from kvsift.attention.triton_backend import TritonBackend

    return TritonBackend()
