"""Which backend attends on a device."""

from functools import cache

import torch

from kvsift.attention.backend import AttentionBackend

TORCH = AttentionBackend()


@cache
def backend_for(device: torch.device, compile: bool = False) -> AttentionBackend:
    return TORCH
