"""kvsift's own scorers, and `Auto`, which chooses among them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import require_count, require_number
from kvsift.eviction.scorer import (
    BudgetSharing,
    LateCut,
    Layer,
    Scorer,
    Traits,
    copying,
    gate_inputs,
    gate_of,
    replayed_squares,
    traits,
    unrotated_keys,
)
from kvsift.eviction.scorers.published import KVzip

FIRST_AUTO = "trail"
"""What `auto` means in older files, which do not record the scorer that it stood for."""

_OPENING_TOKENS = 4  # Most heads park their attention there, which says nothing of the text.
_PEAKS = 8
_BLIND_WEIGHT = 0.05
_STEEPNESS = 4
_MAX_LOG_SCORE = 20.0


@dataclass(frozen=True, kw_only=True)
class Trail(Scorer):
    """Keeps what the question attends to, and in the heads that copy, what follows it.

    The question finds where an answer starts. Writing it out takes the tokens after that, but only
    in the few heads that look sharply at the text. All heads and layers share one budget.
    """

    window: int = 32
    half_life: float = 64
    """The tokens over which a trail, the score that later tokens inherit, fades to half."""
    strength: float = 0.2
    """The share of a token's score that the next one inherits, in the sharpest possible head."""
    _traits = Traits(BudgetSharing(across_layers=True, floor=0), is_headwise=True)

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        require_number("half_life", self.half_life, 0, above=True)
        require_number("strength", self.strength, 0)

    def score(self, layer: Layer) -> Tensor:
        peaks = layer.attention.amax(dim=(1, 2))  # [heads, tokens]
        cues = peaks.where(layer.candidates & (layer.positions >= _OPENING_TOKENS), 0)
        sharpness = cues.topk(min(_PEAKS, cues.shape[1])).values.mean(dim=1, keepdim=True)
        # A trail fades by position, so the gaps of an earlier cut count too. In logarithms, the
        # strongest faded cue before each token is a running maximum.
        fading = (layer.positions - layer.positions[:, -1:]) * (math.log(2) / self.half_life)
        trail = ((cues.log() + fading).cummax(dim=1).values - fading).exp()
        return sharpness.sqrt() * torch.maximum(peaks, self.strength * sharpness * trail)


@dataclass(frozen=True)
class Linger(Scorer):
    """Keeps what `Trail` keeps, and also the unusual tokens in the heads that copy.

    It keeps twice the budget until the answer's first tokens have shown what they attend to.
    """

    window = Trail.window
    _traits = traits(Trail())._replace(late_cut=LateCut(slack=2, steps=15), asks_copying=True)

    def score(self, layer: Layer) -> Tensor:
        blind = copying(layer).sqrt()[:, None] * _oddness(layer) ** _STEEPNESS
        return Trail().score(layer) + _BLIND_WEIGHT * blind


def _oddness(layer: Layer) -> Tensor:
    """Returns [heads, tokens]: the share of all keys seen that lie nearer the mean direction.

    Tokens that were evicted earlier count as nearer, so a token keeps its rank from cut to cut.
    """
    keys, candidates = unrotated_keys(layer), layer.candidates
    unit = F.normalize(keys, dim=-1, out=keys)
    anchor = candidates[:, None].float() @ unit  # [heads, 1, dim]
    likeness = (anchor @ unit.mT)[:, 0].where(candidates, torch.inf)
    order = likeness.argsort(dim=1, stable=True)
    places = torch.arange(order.shape[1], dtype=torch.float32, device=order.device)
    odder = torch.empty_like(likeness).scatter_(1, order, places.expand_as(order))
    return (1 - odder / (layer.positions[:, -1:] + 1)).clamp_(min=0)


@dataclass(frozen=True, kw_only=True)
class Recital(KVzip):
    """Replays as KVzip does, but sums squared attention, to favour keys that many tokens need."""

    window: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        return replayed_squares(layer)


@dataclass(frozen=True)
class Hunch(Scorer):
    """Predicts `Recital`'s score with a trained gate, after KVzap (arXiv 2601.07891).

    The gate reads a token's key and value, so it can score whatever is cached, at any cut.
    """

    window, sinks = Recital.window, Recital.sinks
    _traits = traits(Recital())._replace(asks_gate=True)

    def score(self, layer: Layer) -> Tensor:
        return gate_of(layer)(gate_inputs(layer)).clamp_(max=_MAX_LOG_SCORE).exp_()


class Auto(Linger):
    """The default: `Linger` with a question in view, and `Recital` before any is known."""

    # It takes no options, so that a later release may choose otherwise.
    stands_for = "linger"
    """The choice with a question in view. Saved documents and run folders record it."""
    _traits = traits(Linger())._replace(for_documents=Recital())
