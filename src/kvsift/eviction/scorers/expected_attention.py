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
        # One query head of each group at a time keeps every temporary as small as the keys.
        variances = [((keys @ matrix) * keys).sum(dim=-1) for matrix in covariance.unbind(1)]
        logits = mean @ keys.mT + torch.stack(variances, dim=1) / 2  # [heads, group, tokens]
        masked = torch.finfo(torch.float32).min
        probabilities = logits.masked_fill(~layer.candidates[:, None], masked).softmax(dim=-1)
        return probabilities.mean(dim=1) * layer.values.float().norm(dim=-1)
