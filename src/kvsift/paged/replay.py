"""KVzip's replay: the model is asked to repeat the text, and its attention is recorded."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import PAD, DenseKV
from kvsift.engine.prompt import REPLAY_ALL, REPLAY_LEAD_TOKENS, REPLAY_PART, replay_size
from kvsift.io.texts import common_length
from kvsift.paged.prefill_pass import PrefillPass
from kvsift.text.prompts import Prompts

_SINKS = 4


def replay(
    prefill: PrefillPass,
    ids: list[int],
    prompts: Prompts,
    context: int | None,
    run: Callable[["ReplayPass", list[int], int], object],
) -> None:
    """Add `replayed` to the query statistics of a prefill of `ids` that has yet to evict.

    `run` passes some tokens through the model, from a position on.
    """
    first = max(prefill.replayed_until, min(common_length(ids, prompts.opening), len(ids) - 1))
    whole, part = map(prompts.following, (REPLAY_ALL, REPLAY_PART))
    size = replay_size(len(ids), prompts, context)
    for start in range(first, len(ids), size):
        text = range(start, min(len(ids), start + size))
        cue = whole if start == first else part + ids[start - REPLAY_LEAD_TOKENS : start]
        handler = ReplayPass(prefill, len(ids), first, text)
        run(handler, cue + prompts.closing + ids[text.start : text.stop], len(ids) - prefill.shift)


class ReplayPass:
    """Attends to the whole prompt and stores nothing."""

    def __init__(self, prefill: PrefillPass, seen: int, first: int, text: range) -> None:
        """Of the `seen` tokens, those from `first` on are replayed: in this pass, `text`."""
        self._prefill, self._seen, self._first, self._text = prefill, seen, first, text

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        prefill, backend, (heads, new) = self._prefill, backend_for(key.device), key.shape[1:3]
        packed, stats = prefill.layers[layer], prefill.stats[layer]
        held, queries = packed.to(key.device).dense(), query[0].unflatten(0, (heads, -1))
        positions = torch.arange(self._seen, self._seen + new, dtype=torch.int32, device=key.device)
        fresh = DenseKV.of_new_tokens(key, value, positions, query.dtype)
        params = params._replace(padding=packed.padding)
        # As in the paper, the scores' softmax leaves out the parts that other passes replay.
        evicted = self._seen - held.tokens
        start, stop = (max(0, end - evicted) for end in (self._text.start, self._text.stop))
        base = min(start, max(_SINKS, self._first - evicted))
        scored = held.span(0, base).followed_by(held.span(start, stop), fresh)
        largest, squares = (
            own.to(packed.device) for own in backend.strongest_attention(queries, scored, params)
        )
        known = stats.get("replayed", largest.new_zeros(*held.positions.shape, 2)).clone()
        for columns, among in (slice(base),) * 2, (slice(start, stop), slice(base, -new)):
            known[:, columns, 0].clamp_(min=largest[:, among])
            known[:, columns, 1] += squares[:, among]
        if prefill.replayed:
            earlier = (held.positions != PAD) & (held.positions < prefill.replayed_until)
            known.masked_scatter_(earlier[..., None], prefill.replayed[layer].to(known.device))
        prefill.stats[layer] = stats | {"replayed": known}
        return backend.prefill(queries, held.followed_by(fresh), params).flatten(1, 2)[None]
