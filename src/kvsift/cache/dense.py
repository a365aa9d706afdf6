"""One layer of one sequence, as attention and scorers work on it."""

from typing import NamedTuple

import torch
from torch import Tensor

HOLE = -1


class DenseKV(NamedTuple):
    """Each head's tokens are in order of position.

    A head with fewer tokens than the others begins with holes: zero vectors at position `HOLE`.
    """

    keys: Tensor  # [heads, tokens, dim]
    values: Tensor  # [heads, tokens, dim]
    positions: Tensor  # [heads, tokens], int32

    @property
    def tokens(self) -> int:
        return self.positions.shape[1]

    def followed_by(self, *later: "DenseKV") -> "DenseKV":
        return DenseKV(*(torch.cat(parts, dim=1) for parts in zip(self, *later, strict=True)))

    def slots_among(self, positions: Tensor) -> Tensor:
        """[heads, tokens]: where these stand among [heads, more] positions that include them."""
        return torch.searchsorted(positions.contiguous(), self.positions.contiguous())

    def span(self, start: int, stop: int | None = None) -> "DenseKV":
        """A view of the slots from `start` to `stop`."""
        return DenseKV(*(part[:, start:stop] for part in self))
