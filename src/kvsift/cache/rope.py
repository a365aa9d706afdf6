"""Rotates keys and queries as a layer's rotary position embedding (RoPE) does."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.codec import decode, encode
from kvsift.cache.packed import PackedKV
from kvsift.cache.transfer import to_device


class Rope(NamedTuple):
    """A pure rotation. Any scaling, such as YaRN's, is in the vectors already."""

    frequencies: tuple[float, ...]
    """Each rotates one pair of dimensions. Any further dimensions are not rotated."""
    interleaved: bool

    def rotate(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """Moves each of the [..., dim] vectors by its [...] `steps`, in float32."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos(), angles.sin())

    def mean_rotation(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """Returns the [..., dim] vectors, averaged over their rotations by [count] `steps`."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos().mean(dim=0), angles.sin().mean(dim=0))

    def _angles(self, steps: Tensor) -> Tensor:
        return steps[..., None].float() * to_device(self.frequencies, steps.device, torch.float32)

    def _applied(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs, result = len(self.frequencies), vectors.to(torch.float32, copy=True)
        if self.interleaved:
            x, y = result[..., : 2 * pairs : 2], result[..., 1 : 2 * pairs : 2]
        else:
            x, y = result[..., :pairs], result[..., pairs : 2 * pairs]
        x[...], y[...] = x * cos - y * sin, y * cos + x * sin
        return result


def renumbered(kept: PackedKV, before: Tensor, step: int, rope: Rope) -> PackedKV:
    """Rotates the keys to close the gaps left by eviction, and moves all by `step`.

    `kept` must be compact. `before` is [heads, tokens]: the positions held before eviction. Every
    eviction closes the gaps it makes, so a key's distance from the next token is its distance
    from the end of its head.
    """
    head_ends = kept.per_token(to_device(kept.counts, kept.device).cumsum(0))
    columns = torch.arange(len(head_ends), device=kept.device) - head_ends + before.shape[1]
    steps, (keys, _, _, scales) = columns - kept.columns_among(before) + step, kept.slots
    if scales is None:
        keys = rope.rotate(keys, steps).to(keys.dtype)
    else:
        moved = rope.rotate(decode(keys, scales[:, 0], torch.float32), steps)
        keys, exponents = encode(moved, kept.slots.format.bits or 8)
        scales = torch.stack([exponents, scales[:, 1]], dim=1)
    return kept._replace(slots=kept.slots._replace(keys=keys, scales=scales))
