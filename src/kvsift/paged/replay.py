"""KVzip's replay: the model is asked to repeat the text, and its attention is recorded."""

from collections.abc import Iterator

from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import PAD, DenseKV
from kvsift.engine.prompt import REPLAY_ALL, REPLAY_LEAD_TOKENS, REPLAY_PART, replay_size
from kvsift.io.texts import common_prefix
from kvsift.paged.prefill_pass import PrefillPass
from kvsift.text.prompts import Prompts

_SINKS = 4


def replay_passes(
    prefill: PrefillPass, ids: list[int], prompts: Prompts, context: int | None
) -> Iterator[tuple[list[int], "ReplayPass"]]:
    """Yields the tokens and handler of each pass. They add `replayed` to the prefill's stats."""
    scored = prefill.past.prefilled if prefill.past.replayed else 0
    first = max(scored, min(common_prefix(ids, prompts.opening), len(ids) - 1))
    whole, part = map(prompts.encode_within, (REPLAY_ALL, REPLAY_PART))
    size = replay_size(len(ids), prompts, context)
    for start in range(first, len(ids), size):
        text = range(start, min(len(ids), start + size))
        cue = whole if start == first else part + ids[start - REPLAY_LEAD_TOKENS : start]
        tokens = cue + prompts.closing + ids[text.start : text.stop]
        yield tokens, ReplayPass(prefill, len(ids), first, text)


class ReplayPass:
    """The attention handler of a replay. It attends to the whole prompt, and caches nothing."""

    def __init__(self, prefill: PrefillPass, length: int, first: int, text: range) -> None:
        """Prepares one pass, which repeats `text`. All passes cover `first` to `length`."""
        self._prefill, self._length, self._first, self._text = prefill, length, first, text

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        prefill, backend, (heads, new) = self._prefill, backend_for(key.device), key.shape[1:3]
        packed, stats = prefill.layers[layer], prefill.stats[layer]
        held, queries = packed.to(key.device).dense(), query[0].unflatten(0, (heads, -1))
        fresh = DenseKV.of_new_tokens(key, value, self._length, query.dtype)
        params = params._replace(padding=packed.padding)
        # As in the paper, the scores' softmax leaves out the parts that other passes replay.
        evicted = self._length - held.tokens
        start, stop = (max(0, end - evicted) for end in (self._text.start, self._text.stop))
        base = min(start, max(_SINKS, self._first - evicted))
        scored = held.span(0, base).followed_by(held.span(start, stop), fresh)
        largest, squares = (
            part.to(packed.device) for part in backend.strongest_attention(queries, scored, params)
        )
        scores = stats.get("replayed", largest.new_zeros(*held.positions.shape, 2)).clone()
        spans = (slice(base), slice(base)), (slice(start, stop), slice(base, -new))
        for columns, in_scored in spans:
            scores[:, columns, 0].clamp_(min=largest[:, in_scored])
            scores[:, columns, 1] += squares[:, in_scored]
        if (past := prefill.past).replayed:
            earlier = (held.positions != PAD) & (held.positions < past.prefilled)
            scores.masked_scatter_(earlier[..., None], past.replayed[layer].to(scores.device))
        prefill.stats[layer] = stats | {"replayed": scores}
        return backend.prefill(queries, held.followed_by(fresh), params).flatten(1, 2)[None]
