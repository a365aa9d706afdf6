"""How one layer attends: its scale, sliding window, soft cap and sinks."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.dense import PAD


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[query heads]: logits that take a share of the softmax and have no value."""
    chunked: bool = False
    """Whether a query sees only back to the last multiple of `window`."""
    padding: tuple[int, ...] = ()
    """In prefill after unequal heads: each head's leading columns, which nothing sees."""

    @property
    def fusable(self) -> bool:
        """Whether torch's fused attention can compute it."""
        return self.softcap is None and self.sinks is None

    def visible(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """The two broadcast against each other."""
        visible = key_positions <= query_positions
        if self.window is not None:
            visible = visible & self.within_window(query_positions, key_positions)
        return visible & (key_positions != PAD) if self.padding else visible

    def within_window(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        assert self.window is not None
        reach = query_positions % self.window + 1 if self.chunked else self.window
        return key_positions > query_positions - reach

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap

    def softmax(self, logits: Tensor, in_place: bool = False) -> Tensor:
        """[..., heads, group, queries, keys], masked -> weights of the same shape."""
        if self.sinks is None:
            # In place, a block of a prompt's weights stays in the processor's cache.
            return torch.softmax(logits, dim=-1, out=logits if in_place else None)
        sinks = self.sinks.float().view(*logits.shape[-4:-2], 1, 1)
        return logits.softmax(dim=-1) * torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks)
