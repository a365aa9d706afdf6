"""Infers a layer's rotary embedding from its keys."""

from collections.abc import Iterable

from torch import Tensor

from kvsift.cache.rope import Rope

FAR = 500
TOLERANCE = 0.05  # This is far above 16-bit rounding, and far below a wrong rotation's error.


def ropes_with(frequencies: Iterable[Tensor]) -> list[Rope]:
    """Returns the candidates: each set of frequencies, interleaved or not, and no rotation."""
    distinct = dict.fromkeys(tuple(inv_freq.tolist()) for inv_freq in frequencies)
    ropes = [Rope(values, interleaved) for values in distinct for interleaved in (False, True)]
    return ropes and [*ropes, Rope((), False)]


def rope_of(keys: Tensor, ropes: list[Rope], distance: int) -> Rope | None:
    """Returns the rope that explains `keys`, [2, heads, dim]: a token at 0 and at `distance`."""
    steps, (near, far) = keys.new_full((), distance), keys
    errors = [
        (relative_error(rope.rotate(near, steps), far), rope)
        for rope in ropes
        if 2 * len(rope.frequencies) <= keys.shape[-1]
    ]
    error, best = min(errors, key=lambda pair: pair[0], default=(1.0, None))
    return best if error < TOLERANCE else None


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
