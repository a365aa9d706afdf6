"""kvsift's own scorer, for a prompt of any shape."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.eviction.scorer import LateCut, Layer, Scorer, copying, traits, unrotated_keys
from kvsift.eviction.scorers.trail import Trail

_TRAIL = Trail()
_BLIND_WEIGHT = 0.05
_STEEPNESS = 4


@dataclass(frozen=True)
class Linger(Scorer):
    """`Trail`, plus what needs no question: the unusual tokens, in the heads that copy.

    It keeps twice the budget until the answer's first tokens have shown what they attend to.
    """

    window = _TRAIL.window
    _traits = traits(_TRAIL)._replace(late_cut=LateCut(slack=2, steps=15), asks_copying=True)

    def score(self, layer: Layer) -> Tensor:
        blind = copying(layer).sqrt()[:, None] * _oddness(layer) ** _STEEPNESS
        return _TRAIL.score(layer) + _BLIND_WEIGHT * blind


def _oddness(layer: Layer) -> Tensor:
    """[heads, tokens]: the share of the tokens seen that lie nearer the head's mean direction.

    Tokens that were evicted earlier count as nearer, so a token keeps its place from cut to cut.
    """
    unit, candidates = F.normalize(unrotated_keys(layer), dim=-1), layer.candidates
    anchor = candidates[:, None].float() @ unit  # [heads, 1, dim]
    likeness = (anchor @ unit.mT)[:, 0].where(candidates, torch.inf)
    order = likeness.argsort(dim=1, stable=True)
    places = torch.arange(order.shape[1], dtype=torch.float32, device=order.device)
    odder = torch.empty_like(likeness).scatter_(1, order, places.expand_as(order))
    return (1 - odder / (layer.positions[:, -1:] + 1)).clamp_(min=0)
