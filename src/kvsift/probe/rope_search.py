"""Finding a layer's rotary embedding from its keys."""

from collections.abc import Iterable

from torch import Tensor

from kvsift.cache.rope import Rope

FAR = 500
TOLERANCE = 0.05  # Well over 16-bit rounding, and well under a wrong pairing or map.


def ropes_with(frequencies: Iterable[Tensor]) -> list[Rope]:
    """Each of a model's sets, paired either way. Some of its layers may have none."""
    known = dict.fromkeys(tuple(own.tolist()) for own in frequencies)
    turning = [Rope(each, interleaved) for each in known for interleaved in (False, True)]
    return turning and [*turning, Rope((), False)]


def rope_of(keys: Tensor, ropes: list[Rope], distance: int) -> Rope | None:
    """keys is [2, heads, dim]: the same token's, at position 0 and at `distance`."""
    steps, (near, far) = keys.new_full((), distance), keys
    errors = [
        (relative_error(rope.rotate(near, steps), far), rope)
        for rope in ropes
        if 2 * len(rope.frequencies) <= keys.shape[-1]
    ]
    error, best = min(errors, key=lambda pair: pair[0], default=(1.0, None))
    return best if error < TOLERANCE else None


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())
