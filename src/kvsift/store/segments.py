"""The layout of a segment, and the names of a prompt's segments.

A segment holds each layer's keys and then its values, each as [heads, SEGMENT_TOKENS, dim].
"""

import hashlib
import json
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.store.store import FORMAT

SEGMENT_TOKENS = 256


class LayerShape(NamedTuple):
    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype


class SegmentLayout:
    def __init__(self, layers: Iterable[LayerShape]) -> None:
        self.layers = list(layers)
        sizes = (
            layer.heads * SEGMENT_TOKENS * dim * layer.dtype.itemsize
            for layer in self.layers
            for dim in (layer.key_dim, layer.value_dim)
        )
        self.offsets = list(accumulate(sizes, initial=0))
        """Layer n's keys start at byte `offsets[2 * n]`, and its values at the next offset."""
        self.nbytes = self.offsets[-1]

    def views(self, segment: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """Returns one layer's keys and values within a segment's bytes."""
        heads, key_dim, value_dim, dtype = self.layers[layer]
        start, middle, stop = self.offsets[2 * layer : 2 * layer + 3]
        return (
            segment[start:middle].view(dtype).view(heads, SEGMENT_TOKENS, key_dim),
            segment[middle:stop].view(dtype).view(heads, SEGMENT_TOKENS, value_dim),
        )

    def packed(self, layer: int, keys: Tensor, values: Tensor) -> Tensor:
        """Returns [segments, bytes]: the layer's part of each segment of [heads, tokens, dim]."""
        count, dtype = keys.shape[1] // SEGMENT_TOKENS, self.layers[layer].dtype
        rows = keys.new_empty(count, (keys.numel() + values.numel()) // count, dtype=dtype)
        targets = rows.split([keys.numel() // count, values.numel() // count], dim=1)
        for target, part in zip(targets, (keys, values), strict=True):
            by_segment = part.unflatten(1, (count, SEGMENT_TOKENS)).transpose(0, 1)
            target.view(by_segment.shape).copy_(by_segment)
        return rows.view(torch.uint8)


def segment_names(scope: object, layout: SegmentLayout, ids: list[int]) -> list[str]:
    """Names each whole segment by a hash of `scope` and of every token up to the segment's end.

    `scope` is anything that JSON can hold. It stands for the model, its settings and the salt.
    """
    start = json.dumps([FORMAT, SEGMENT_TOKENS, scope, layout.layers], default=str)
    digest, tokens, names = hashlib.sha256(start.encode()), np.array(ids, "<i4"), []
    for stop in range(SEGMENT_TOKENS, len(ids) + 1, SEGMENT_TOKENS):
        digest.update(tokens[stop - SEGMENT_TOKENS : stop].data)
        names.append(digest.hexdigest())
    return names


def state_name(segment_name: str) -> str:
    """Names the entry that holds the recurrent state at a segment's end."""
    return hashlib.sha256(f"state {segment_name}".encode()).hexdigest()


def whole_segments(tokens: int) -> int:
    """Rounds a count of tokens down to the end of a segment."""
    return max(0, tokens) // SEGMENT_TOKENS * SEGMENT_TOKENS
