"""Expected Attention (Devoto et al., 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count
from kvsift.eviction.scorer import QUESTION_TOKENS, Layer, Scorer, Traits


@dataclass(frozen=True, kw_only=True)
class ExpectedAttention(Scorer):
    """Keeps what future queries would attend to, if they are distributed as the prompt's were."""

    sinks: int = 4
    needs = ("forecast",)
    _traits = Traits(later_window=QUESTION_TOKENS)

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        mean, covariance = layer.forecast
        keys = layer.keys.float()
        # A member of the group at a time, so that nothing larger than the keys is held.
        spread = [((keys @ own) * keys).sum(dim=-1) for own in covariance.unbind(1)]
        logits = mean @ keys.mT + torch.stack(spread, dim=1) / 2  # [heads, group, tokens]
        hidden = torch.finfo(torch.float32).min
        shares = logits.masked_fill(~layer.candidates[:, None], hidden).softmax(dim=-1)
        return shares.mean(dim=1) * layer.values.float().norm(dim=-1)
