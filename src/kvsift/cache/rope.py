"""Finds a layer's rotary position embedding (RoPE) from its keys, and rotates vectors by it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.codec import decode, encode
from kvsift.cache.layer import PackedKV
from kvsift.cache.transfer import to_device

PROBE_DISTANCE = 500
_TOLERANCE = 0.05  # This is far above 16-bit rounding, and far below a wrong rotation's error.


class Rope(NamedTuple):
    """A pure rotation. Any scaling, such as YaRN's, is in the vectors already."""

    frequencies: tuple[float, ...]
    """Each rotates one pair of dimensions. Any further dimensions are not rotated."""
    interleaved: bool

    def rotate(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """Moves each of the [..., dim] vectors by its [...] `steps`, in float32."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos(), angles.sin_())

    def mean_rotation(self, vectors: Tensor, steps: Tensor) -> Tensor:
        """Returns the [..., dim] vectors, averaged over their rotations by [count] `steps`."""
        angles = self._angles(steps)
        return self._applied(vectors, angles.cos().mean(dim=0), angles.sin().mean(dim=0))

    def _angles(self, steps: Tensor) -> Tensor:
        return steps[..., None].float() * to_device(self.frequencies, steps.device, torch.float32)

    def _applied(self, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        pairs, result = (
            len(self.frequencies),
            vectors.to(torch.float32, memory_format=torch.contiguous_format, copy=True),
        )
        if self.interleaved:  # As complex numbers the pairs are contiguous, and so much faster.
            rotated = torch.view_as_complex(result[..., : 2 * pairs].unflatten(-1, (pairs, 2)))
            rotated *= torch.complex(cos, sin)
        else:
            x, y = result[..., :pairs], result[..., pairs : 2 * pairs]
            turned = x * sin  # Working in place spares four temporaries of a layer's size.
            x.mul_(cos).sub_(y * sin)
            y.mul_(cos).add_(turned)
        return result


def renumbered(kept: PackedKV, before: Tensor, step: int, rope: Rope) -> PackedKV:
    """Rotates the keys to close the gaps left by eviction, and shifts all by `step` positions.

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


def candidate_ropes(frequencies: Iterable[Tensor]) -> list[Rope]:
    """Returns the candidates: each set of frequencies, interleaved or not, and no rotation."""
    distinct = dict.fromkeys(tuple(inv_freq.tolist()) for inv_freq in frequencies)
    ropes = [Rope(values, interleaved) for values in distinct for interleaved in (False, True)]
    return ropes and [*ropes, Rope((), False)]


def infer_rope(keys: Tensor, ropes: list[Rope], distance: int) -> Rope | None:
    """Returns the rope that fits [2, heads, dim] `keys`: one token's, at 0 and at `distance`."""
    steps, (near, far) = keys.new_full((), distance), keys
    errors = [
        (_relative_error(rope.rotate(near, steps), far), rope)
        for rope in ropes
        if 2 * len(rope.frequencies) <= keys.shape[-1]
    ]
    error, best = min(errors, key=lambda pair: pair[0], default=(1.0, None))
    return best if error < _TOLERANCE else None


def differs(actual: Tensor, expected: Tensor) -> bool:
    """Returns whether two tensors differ by more than rounding."""
    return _relative_error(actual, expected) > _TOLERANCE


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
