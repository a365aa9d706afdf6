"""What attention needs to know about the sequences of one decode step."""

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints
from kvsift.cache.slots import SlotFormat


class AttentionMetadata:
    """Kernels read only `inputs`, so a CUDA graph serves any batch that is written to it."""

    def __init__(self, caches: list[PagedKV], inputs: Tensor) -> None:
        """`inputs` is what `describe` gave for `caches`, on the device."""
        self.caches = caches
        self._formats = {at: own.pool.format for own in caches[0].tables for at in own.layers}
        self._inputs = {inputs.device: inputs}

    @staticmethod
    def describe(caches: list[PagedKV], rows: int) -> Ints:
        """[1 + layers, rows]: each new token's position, then each layer's table address.

        Rows past the last of `caches` are padding. Their address is 0, and kernels skip them.
        """
        inputs = np.zeros((1 + caches[0].layer_count, rows), dtype=np.int64)
        inputs[0, : len(caches)] = [cache.length for cache in caches]
        for tables in zip(*(cache.tables for cache in caches), strict=True):
            addresses = np.array([table.layer_addresses for table in tables])
            inputs[1:, : len(caches)][list(tables[0].layers)] = addresses.T
        return inputs

    def format(self, layer: int) -> SlotFormat:
        return self._formats[layer]

    def inputs_on(self, device: torch.device) -> Tensor:
        if device not in self._inputs:
            self._inputs[device] = next(iter(self._inputs.values())).to(device)
        return self._inputs[device]
