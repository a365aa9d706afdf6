"""kvsift's scorer for a text whose questions are not known yet, without a replay."""

from dataclasses import dataclass

from torch import Tensor

from kvsift.eviction.scorer import Layer, Scorer, gate_inputs, gate_of, traits
from kvsift.eviction.scorers.recital import Recital

_RECITAL = Recital()
_MAX_LOG_SCORE = 20.0


@dataclass(frozen=True)
class Hunch(Scorer):
    """Predicts `Recital`'s score with a trained gate, after KVzap (arXiv 2601.07891).

    The gate reads a token's key and value, so it can score whatever is cached, at any cut.
    """

    window, sinks = _RECITAL.window, _RECITAL.sinks
    _traits = traits(_RECITAL)._replace(asks_gate=True)

    def score(self, layer: Layer) -> Tensor:
        return gate_of(layer)(gate_inputs(layer)).clamp_(max=_MAX_LOG_SCORE).exp_()
