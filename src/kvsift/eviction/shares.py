"""Divides a number of slots among layers, in exact arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction


def proportional_shares(
    total: int, weights: Sequence[float], caps: Sequence[int]
) -> list[Fraction]:
    """Shares `total` by weight. What a capped layer cannot take goes to the others."""
    shares = [Fraction(cap) for cap in caps]
    uncapped = {layer: Fraction(weight) for layer, weight in enumerate(weights)}
    left = total
    while uncapped:
        whole = sum(uncapped.values())
        offers = {
            layer: left * weight / whole if whole else Fraction(left, len(uncapped))
            for layer, weight in uncapped.items()
        }
        capped = [layer for layer, offer in offers.items() if offer > caps[layer]]
        if not capped:
            return [offers.get(layer, share) for layer, share in enumerate(shares)]
        for layer in capped:
            left -= caps[layer]
            del uncapped[layer]
    return shares


def round_keeping_total(shares: Sequence[Fraction]) -> list[int]:
    """Rounds down, then gives the slots left over to the largest remainders, earliest first."""
    counts = [math.floor(share) for share in shares]
    left_over = int(sum(shares)) - sum(counts)
    for layer in sorted(range(len(shares)), key=lambda i: counts[i] - shares[i])[:left_over]:
        counts[layer] += 1
    return counts
