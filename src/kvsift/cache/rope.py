"""Turning keys and queries as a layer's rotary embedding does."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.codec import encoded, restored
from kvsift.cache.packed import PackedKV


class Rotary(NamedTuple):
    """A pure rotation: any amplitude, such as YaRN's, is in the vectors already."""

    frequencies: tuple[float, ...]
    """One for each pair of dimensions. Any further dimensions are not turned."""
    interleaved: bool

    def turned(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """[..., dim] vectors, each moved by its [...] number of positions. Returns float32."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos(), angles.sin())

    def mean_turned(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """The mean of [..., dim] vectors over all of [count] moves."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos().mean(dim=0), angles.sin().mean(dim=0))

    def _angles(self, steps: Tensor) -> Tensor:
        return steps[..., None].float() * steps.new_tensor(self.frequencies, dtype=torch.float32)

    def _applied(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs, result = len(self.frequencies), vectors.to(torch.float32, copy=True)
        if self.interleaved:
            x, y = result[..., : 2 * pairs : 2], result[..., 1 : 2 * pairs : 2]
        else:
            x, y = result[..., :pairs], result[..., pairs : 2 * pairs]
        x[...], y[...] = x * cos - y * sin, y * cos + x * sin
        return result


def renumbered(kept: PackedKV, before: Tensor, step: int, rotary: Rotary) -> PackedKV:
    """Close the gaps that a cut has left, and move the next token's position by `step`.

    `before` is [heads, tokens]: the positions held before the cut. Every cut closes its own gaps,
    so a key's distance from the next token is its distance from the end of its lane.
    """
    entries, stored = kept.entries(), kept.pool.keys.dtype
    were_at = entries.slots_among(before)
    are_at = torch.arange(before.shape[1] - entries.tokens, before.shape[1], device=before.device)
    keys = rotary.turned(restored(entries.keys, torch.float32), are_at - were_at + step)
    keys = encoded(keys) if stored == torch.int8 else keys.to(stored)
    return PackedKV.of(entries._replace(keys=keys), kept.counts).compact()
