"""Ordering tokens, with ties broken by position on every device."""

import torch
from torch import Tensor


def best_first(scores: Tensor, tiers: Tensor) -> Tensor:
    """Order [heads, tokens] by tier, then by score, then by position. Returns indices."""
    by_score = scores.argsort(dim=-1, descending=True, stable=True)
    by_tier = (
        tiers.to(torch.int8).gather(-1, by_score).argsort(dim=-1, descending=True, stable=True)
    )
    return by_score.gather(-1, by_tier)


def among_best(values: Tensor, count: int) -> Tensor:
    """The mask of the `count` largest of [tokens] values, without a sort."""
    if count >= len(values):
        return torch.ones_like(values, dtype=torch.bool)
    lowest = values.kthvalue(len(values) - count + 1).values
    above, tied = values > lowest, values == lowest
    return above | (tied & (tied.cumsum(dim=0) <= count - above.sum()))


def top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest along the last dimension, and their indices, without a full sort."""
    if count >= values.shape[-1]:
        return values.sort(dim=-1, descending=True, stable=True)
    largest, indices = values.topk(count + 1)
    # topk settles a tie at the cut arbitrarily, so only those rows are sorted.
    tied = largest[..., -1] == largest[..., -2]
    if tied.any():
        indices[tied] = values[tied].argsort(dim=-1, descending=True, stable=True)[:, : count + 1]
    return largest[..., :count], indices[..., :count]
