"""One layer of one sequence as dense tensors, which prefill attention and scorers work on."""

from typing import NamedTuple

import torch
from torch import Tensor

PAD = -1


class DenseKV(NamedTuple):
    """A layer's keys and values, with each head's tokens in order of position.

    A head with fewer tokens than the others is padded at the front: zero vectors at position `PAD`.
    """

    keys: Tensor  # [heads, tokens, dim]
    values: Tensor  # [heads, tokens, dim]
    positions: Tensor  # [heads, tokens], int32

    @classmethod
    def of_new_tokens(
        cls, key: Tensor, value: Tensor, positions: Tensor, dtype: torch.dtype
    ) -> "DenseKV":
        """Takes a model's [1, heads, new, dim] key and value, and their [new] positions."""
        parts = key[0].to(dtype), value[0].to(dtype), positions.expand(key.shape[1], -1)
        return cls(*(part.contiguous() for part in parts))

    @property
    def tokens(self) -> int:
        return self.positions.shape[1]

    @property
    def with_values(self) -> "DenseKV":
        """This layer with its keys as values too, if it stores a latent (MLA) and no values."""
        return self if self.values.shape[-1] else self._replace(values=self.keys)

    def followed_by(self, *later: "DenseKV") -> "DenseKV":
        return DenseKV(*(torch.cat(parts, dim=1) for parts in zip(self, *later, strict=True)))

    def span(self, start: int, stop: int | None = None) -> "DenseKV":
        """Returns a view of the columns from `start` to `stop`."""
        return DenseKV(*(part[:, start:stop] for part in self))

    def take(self, columns: Tensor) -> "DenseKV":
        """Returns a copy of the [heads, kept] `columns`."""
        heads = torch.arange(len(columns), device=columns.device)[:, None]
        return DenseKV(*(part[heads, columns] for part in self))
