"""KVzip's replay: the model is asked to repeat the text, and its attention is recorded."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.engine.prompt import REPLAY_ALL, REPLAY_LEAD_TOKENS, REPLAY_PART, replay_size
from kvsift.io.texts import common_prefix
from kvsift.text.prompts import Prompts

_SINKS = 4


class Replay(NamedTuple):
    """One pass, which repeats `text`. All of a prompt's passes cover `first` to `length`."""

    tokens: list[int]
    text: range
    first: int
    length: int

    def scored(
        self,
        scores: Tensor | None,
        queries: Tensor,
        held: DenseKV,
        fresh: DenseKV,
        params: AttentionParams,
    ) -> Tensor:
        """Returns the held tokens' [heads, tokens, 2] `scores`, raised by these queries' attention.

        `fresh` has the pass's tokens so far, and `queries` belong to the last of them.
        """
        # As in the paper, the scores' softmax leaves out the parts that other passes replay.
        evicted = self.length - held.tokens
        start, stop = (max(0, end - evicted) for end in (self.text.start, self.text.stop))
        base = min(start, max(_SINKS, self.first - evicted))
        attended = held.span(0, base).followed_by(held.span(start, stop), fresh)
        strongest = backend_for(queries.device).strongest_attention(queries, attended, params)
        if scores is None:
            scores = strongest[0].new_zeros(*held.positions.shape, 2)
        scores, (largest, squares) = scores.clone(), (p.to(scores.device) for p in strongest)
        spans = (slice(base), slice(base)), (slice(start, stop), slice(base, -fresh.tokens))
        for columns, in_attended in spans:
            scores[:, columns, 0].clamp_(min=largest[:, in_attended])
            scores[:, columns, 1] += squares[:, in_attended]
        return scores


def replays(ids: list[int], scored: int, prompts: Prompts, context: int | None) -> Iterator[Replay]:
    """Yields the passes that score a prompt, whose first `scored` tokens already have scores."""
    first = max(scored, min(common_prefix(ids, prompts.opening), len(ids) - 1))
    whole, part = map(prompts.encode_within, (REPLAY_ALL, REPLAY_PART))
    size = replay_size(len(ids), prompts, context)
    for start in range(first, len(ids), size):
        text = range(start, min(len(ids), start + size))
        cue = whole if start == first else part + ids[start - REPLAY_LEAD_TOKENS : start]
        yield Replay(cue + prompts.closing + ids[text.start : text.stop], text, first, len(ids))
