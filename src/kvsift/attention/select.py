"""Which backend attends on a device."""

import warnings
from functools import cache

import torch

from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.checked import CheckedBackend
from kvsift.attention.cpp_backend import CppBackend
from kvsift.native.layers import layers

_AMPERE = (8, 0)


@cache
def backend_for(device: torch.device) -> AttentionBackend:
    if device.type == "cpu" and layers():
        return CheckedBackend("C++", CppBackend())
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _AMPERE:
        return TORCH
    try:
        from kvsift.attention.triton_backend import TritonBackend
    except ImportError as error:
        warnings.warn(f"Attending with torch, which is slower: {error}", stacklevel=2)
        return TORCH
    return CheckedBackend("Triton", TritonBackend())
