"""Orders tokens on any device, with ties going to the earlier token."""

import torch
from torch import Tensor

DROP, COMPETE, KEEP = -1, 0, 1
"""A token in one of these tiers outranks every token in a lower one, whatever their scores."""

LOWEST_RANK = -(2**63)
_INDEX_BITS = 31
_LAST_INDEX = 2**_INDEX_BITS - 1
_TIER = 2**62


def ranks_of(scores: Tensor, first_index: int = 0) -> Tensor:
    """Turns float32 scores into distinct int64s in the same order along the last dimension.

    A rank also encodes its token's index. Distinct ranks need no stable sort, and no check for
    ties, which would wait for the device.
    """
    # A non-negative float's bits rise with it. Adding 0 turns -0.0 into 0.0.
    bits = (scores + 0.0).view(torch.int32)
    start = _LAST_INDEX - first_index
    countdown = torch.arange(start, start - scores.shape[-1], -1, device=scores.device)
    return torch.add(countdown, bits, alpha=2**_INDEX_BITS)


def in_tiers(ranks: Tensor, tiers: Tensor) -> Tensor:
    """Adds tiers to the ranks of non-negative scores. Only `DROP` gives a negative result."""
    return torch.add(ranks, tiers, alpha=_TIER)


def index_of(ranks: Tensor) -> Tensor:
    return _LAST_INDEX - (ranks & _LAST_INDEX)


def among_best(ranks: Tensor, count: int) -> Tensor:
    """Returns the [heads, tokens] mask of each head's `count` highest ranks."""
    best = ranks.topk(min(count, ranks.shape[1]), sorted=False).values
    return ranks >= best.amin(dim=1, keepdim=True)


def top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the `count` largest values along the last dimension, and their indices."""
    if count >= values.shape[-1]:
        return values.sort(dim=-1, descending=True, stable=True)
    return _top_on_cpu(values, count) if values.is_cpu else top_by_ranks(values, count)


def top_by_ranks(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # A negative float's bits rise as it falls, so all but its sign are flipped.
    ranks = ranks_of(values)
    indices = ranks.where(ranks >= 0, ranks ^ (_LAST_INDEX << _INDEX_BITS)).topk(count).indices
    return values.gather(-1, indices), indices


def _top_on_cpu(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    largest, indices = values.topk(count + 1)
    # topk breaks a tie for the last place arbitrarily, so rows with such a tie are sorted.
    tied = largest[..., -1] == largest[..., -2]
    if tied.any():
        indices[tied] = values[tied].argsort(dim=-1, descending=True, stable=True)[:, : count + 1]
    return largest[..., :count], indices[..., :count]
