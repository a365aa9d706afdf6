"""Computes 95% intervals that stay valid on few examples, where a bootstrap may give zero width."""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance, stdev
from typing import NamedTuple

from scipy import special

_Z = 1.959964


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean_of(values: Sequence[float], least: float = -math.inf) -> Estimate:
    """Returns Student's t interval, for values that have no upper bound."""
    mean, count = fmean(values), len(values)
    half = math.inf if count < 2 else special.stdtrit(count - 1, 0.975) * stdev(values) / count**0.5
    return Estimate(mean, max(least, mean - half), mean + half)


def score_of(scores: Sequence[float]) -> Estimate:
    """Returns Wilson's interval, for scores from 0 to 1.

    It is written with the scores' own variance, so that it serves partial scores too.
    """
    mean, count = fmean(scores), len(scores)
    centre = (mean * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(count * pvariance(scores) + _Z**2 / 4) / (count + _Z**2)
    return Estimate(mean, max(0, min(mean, centre - half)), min(1, max(mean, centre + half)))


def difference_of(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Returns Bonett and Price's interval, for the first score of each pair minus the second.

    It adds one whole win and one whole loss to the data, which a small sample cannot rule out
    however alike its scores are. That serves partial scores too.
    """
    gaps = [first - second for first, second in pairs]
    padded = [*gaps, 1.0, -1.0]
    centre, half = fmean(padded), _Z * math.sqrt(pvariance(padded) / len(padded))
    return Estimate(fmean(gaps), max(-1, centre - half), min(1, centre + half))


def across_tasks(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the mean of independent estimates. Their margins add in quadrature, on each side."""
    mean, count = fmean(e.value for e in estimates), len(estimates)
    below = math.hypot(*(e.value - e.low for e in estimates)) / count
    above = math.hypot(*(e.high - e.value for e in estimates)) / count
    return Estimate(mean, mean - below, mean + above)
