"""The share of a prompt that PartRep repeats, and that a gate learns to pick."""

from fractions import Fraction

DEFAULT_TAU = 0.15


def share_of(tokens: int, tau: float) -> int:
    """Rounded down, but never to nothing."""
    return max(1, int(Fraction(str(tau)) * tokens))
