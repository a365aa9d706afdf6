"""kvsift's own scorer, for a prompt that ends in its question."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.errors import require_count, require_number
from kvsift.eviction.scorer import BudgetSharing, Layer, Scorer, Traits

_OPENING_TOKENS = 4  # Most heads park their attention there, which says nothing of the text.
_PEAKS = 8


@dataclass(frozen=True, kw_only=True)
class Trail(Scorer):
    """Keeps what the question attends to, and in the heads that copy, what follows it.

    The question finds where an answer starts. Writing it out takes the tokens after that, but only
    in the few heads that look sharply at the text. All heads and layers share one budget.
    """

    window: int = 32
    half_life: float = 64
    """The tokens over which a trail fades to half."""
    strength: float = 0.2
    """What the next token inherits, in a head of the greatest sharpness."""
    _traits = Traits(BudgetSharing(across_layers=True, floor=0), is_headwise=True)

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        require_number("half_life", self.half_life, 0, above=True)
        require_number("strength", self.strength, 0)

    def score(self, layer: Layer) -> Tensor:
        peaks = layer.attention.amax(dim=(1, 2))  # [heads, tokens]
        cues = peaks.where(layer.candidates & (layer.positions >= _OPENING_TOKENS), 0)
        sharpness = cues.topk(min(_PEAKS, cues.shape[1])).values.mean(dim=1, keepdim=True)
        # By position, so that a trail fades across the gaps of an earlier cut. In logarithms, the
        # strongest faded cue before each token is a running maximum.
        fading = (layer.positions - layer.positions[:, -1:]) * (math.log(2) / self.half_life)
        trail = ((cues.log() + fading).cummax(dim=1).values - fading).exp()
        return sharpness.sqrt() * torch.maximum(peaks, self.strength * sharpness * trail)
