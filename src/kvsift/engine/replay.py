"""KVzip's second reading: the model is asked to say the text again, and its attention is noted."""

from collections.abc import Callable

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attend, strongest_attention
from kvsift.cache.dense import HOLE
from kvsift.cache.sequence import common_length
from kvsift.engine.prefill_pass import PromptPass, arriving
from kvsift.errors import KvsiftError
from kvsift.models.prompts import Prompts

_ASK_FOR_ALL = "\n\nRepeat the text above exactly."
_ASK_FOR_PART = "\n\nRepeat the text above exactly, starting after: "
REPLAY_TOKENS = 2048
_FEWEST_REPLAY_TOKENS = 16
_LEAD_TOKENS = 8
_SINKS = 4


def replay(
    read: PromptPass,
    ids: list[int],
    prompts: Prompts,
    context: int | None,
    run: Callable[["ReplayPass", list[int], int], object],
) -> None:
    """Add `replayed` to what an uncut reading of `ids` has observed.

    `run` passes some tokens through the model, from a position on.
    """
    first = max(read.replayed_until, min(common_length(ids, prompts.opening), len(ids) - 1))
    whole, part = map(prompts.following, (_ASK_FOR_ALL, _ASK_FOR_PART))
    size = replay_size(len(ids), prompts, context)
    for start in range(first, len(ids), size):
        text = range(start, min(len(ids), start + size))
        cue = whole if start == first else part + ids[start - _LEAD_TOKENS : start]
        visitor = ReplayPass(read, len(ids), first, text)
        run(visitor, cue + prompts.closing + ids[text.start : text.stop], len(ids) - read.row.shift)


def replay_size(tokens: int, prompts: Prompts, context: int | None) -> int:
    """How many tokens are replayed at once, behind a prompt of `tokens`."""
    asking = len(prompts.following(_ASK_FOR_PART)) + _LEAD_TOKENS + len(prompts.closing)
    size = REPLAY_TOKENS if context is None else min(REPLAY_TOKENS, context - tokens - asking)
    if size < _FEWEST_REPLAY_TOKENS:
        raise KvsiftError(
            f"The prompt's {tokens:,} tokens leave no room in the model's context for this "
            "policy's replay. Shorten it, or use another policy."
        )
    return size


class ReplayPass:
    """Attends to the whole prompt and stores nothing."""

    def __init__(self, read: PromptPass, seen: int, first: int, text: range) -> None:
        """Of the `seen` tokens, those from `first` on are replayed: in this call, `text`."""
        self._read, self._seen, self._first, self._text = read, seen, first, text
        self._indices = iter(range(len(read.observed)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        index = next(self._indices)
        lanes, observed = self._read.row.layers[index], self._read.observed[index]
        held, fresh = lanes.to(key.device).entries(), arriving(query, key, value, self._seen)
        rule, queries = rule._replace(holes=lanes.ragged), query[0].unflatten(0, (key.shape[1], -1))
        # As in the paper, the scores' softmax leaves out the parts that other calls replay.
        evicted = self._seen - held.tokens
        start, stop = (max(0, end - evicted) for end in (self._text.start, self._text.stop))
        base = min(start, max(_SINKS, self._first - evicted))
        scored = held.span(0, base).followed_by(held.span(start, stop), fresh)
        home = lanes.pool.keys.device
        largest, squares = (
            part[:, : -fresh.tokens].to(home) for part in strongest_attention(queries, scored, rule)
        )
        known = observed.get("replayed", largest.new_zeros(*held.positions.shape, 2)).clone()
        columns = torch.cat([torch.arange(base), torch.arange(start, stop)]).to(home)
        known[:, columns, 0] = known[:, columns, 0].maximum(largest)
        known[:, columns, 1] += squares
        if self._read.replayed:
            earlier = (held.positions != HOLE) & (held.positions < self._read.replayed_until)
            known[earlier] = self._read.replayed[index]
        self._read.observed[index] = observed | {"replayed": known}
        return attend(queries, held.followed_by(fresh), rule, None).flatten(1, 2)[None]
