"""How one layer attends: its scale, sliding window, soft cap and sinks."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.layer import PAD


class AttentionParams(NamedTuple):
    scale: float
    window: int | None = None
    """The sliding window: a query sees this many positions, including the one it is at."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[query heads]: logits that take a share of the softmax and have no value."""
    chunked: bool = False
    """Whether a query sees only back to the last multiple of `window`."""
    padding: tuple[int, ...] = ()
    """For prefill over heads of unequal length: how many leading columns of each are padding."""

    @property
    def fusable(self) -> bool:
        """Whether torch's fused attention kernels support these settings."""
        return self.softcap is None and self.sinks is None

    def visible(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """Returns which keys each query may attend to. The two arguments are broadcast."""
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
        """Turns masked [..., heads, group, queries, keys] logits into attention weights."""
        if self.sinks is None:
            # Working in place keeps a block of weights in the CPU's cache.
            return torch.softmax(logits, dim=-1, out=logits if in_place else None)
        sinks = self.sinks.float().view(*logits.shape[-4:-2], 1, 1)
        return logits.softmax(dim=-1) * torch.sigmoid(logits.logsumexp(-1, keepdim=True) - sinks)
