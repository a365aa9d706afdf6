"""The arguments of attention: a layer's settings, and the batch of a decode step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.layer import PAD
from kvsift.cache.paged import PagedKV
from kvsift.cache.ranges import Ints
from kvsift.cache.slots import SlotFormat


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None
    """The sliding window: a query sees this many positions, including the one it is at."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[query heads]: logits that take a share of the softmax and have no value."""
    chunked: bool = False
    """Whether a query sees only back to the last multiple of `window`."""
    padding: tuple[int, ...] = ()
    """For prefill over heads of unequal length: how many leading columns of each are padding."""

    @property
    def fusable(self) -> bool:
        """Whether torch's fused attention kernels support these settings."""
        return self.softcap is None and self.sinks is None

    def visible(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Returns which keys each query may attend to. The two arguments are broadcast."""
        visible = key_positions <= query_positions
        if self.window is not None:
            visible = visible & self.within_window(query_positions, key_positions)
        return visible & (key_positions != PAD) if self.padding else visible

    def within_window(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        assert self.window is not None
        reach = query_positions % self.window + 1 if self.chunked else self.window
        return key_positions > query_positions - reach

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def softmax(self, logits: Tensor, in_place: bool = False) -> Tensor:
        """Turns masked [..., heads, group, queries, keys] logits into attention weights."""
        if self.sinks is None:
            # Working in place keeps a block of weights in the CPU's cache.
            return torch.softmax(logits, dim=-1, out=logits if in_place else None)
        sinks = self.sinks.float().view(*logits.shape[-4:-2], 1, 1)
        return logits.softmax(dim=-1) * torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks)


class AttentionMetadata:
    """Describes the sequences of one decode step to attention.

    Kernels read only the `inputs` tensor, so a CUDA graph serves any batch that is written to it.
    """

    def __init__(self, caches: list[PagedKV], inputs: Tensor) -> None:
        """`inputs` is the result of `describe(caches, rows)`, as a tensor on the device."""
        self.caches = caches
        self._inputs = {inputs.device: inputs}

    @staticmethod
    def describe(caches: list[PagedKV], rows: int) -> Ints:
        """Returns [1 + layers, rows]: new tokens' positions, then each layer's table addresses.

        Rows past the last of `caches` are padding. Their address is 0, and kernels skip them.
        """
        inputs = np.zeros((1 + caches[0].layer_count, rows), dtype=np.int64)
        inputs[0, : len(caches)] = [cache.length for cache in caches]
        for tables in zip(*(cache.tables for cache in caches), strict=True):
            addresses = np.array([table.layer_addresses for table in tables])
            inputs[1:, : len(caches)][list(tables[0].layers)] = addresses.T
        return inputs

    def format(self, layer: int) -> SlotFormat:
        return self.caches[0].table_of(layer).pool.format

    def inputs_on(self, device: torch.device) -> Tensor:
        if device not in self._inputs:
            self._inputs[device] = next(iter(self._inputs.values())).to(device)
        return self._inputs[device]


class DecodeCall(NamedTuple):
    """One layer's inputs to attention in a decode step."""

    query: Tensor  # [rows, query heads, 1, dim]
    key: Tensor  # [rows, heads, 1, dim]
    value: Tensor  # [rows, heads, 1, dim]
    params: AttentionParams
    metadata: AttentionMetadata
    layer: int
