"""The attention of a replay, which sees the whole prompt and caches nothing."""

from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import PAD, DenseKV
from kvsift.engine.replay import Replay
from kvsift.paged.prefill_pass import PrefillPass


class ReplayPass:
    """An attention handler that adds `replayed` to a prefill's statistics."""

    def __init__(self, prefill: PrefillPass, replay: Replay) -> None:
        self._prefill, self._replay = prefill, replay

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        prefill, replay = self._prefill, self._replay
        packed, stats = prefill.layers[layer], prefill.stats[layer]
        held, queries = packed.to(key.device).dense(), query[0].unflatten(0, (key.shape[1], -1))
        fresh = DenseKV.of_new_tokens(key, value, replay.length, query.dtype)
        params = params._replace(padding=packed.padding)
        scores = replay.scored(stats.get("replayed"), queries, held, fresh, params).to(
            packed.device
        )
        if (past := prefill.past).replayed:
            earlier = (held.positions != PAD) & (held.positions < past.prefilled)
            scores.masked_scatter_(earlier[..., None], past.replayed[layer].to(scores.device))
        prefill.stats[layer] = stats | {"replayed": scores}
        output = backend_for(key.device).prefill(queries, held.followed_by(fresh), params)
        return output.flatten(1, 2)[None]
