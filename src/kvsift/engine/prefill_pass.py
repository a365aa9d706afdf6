"""One sequence's new tokens on their way through the layers: attend and observe."""

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attend
from kvsift.cache.codec import restored
from kvsift.cache.dense import DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.sequence import Row
from kvsift.eviction.evictor import Evictor, window_attention
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observed, Observer
from kvsift.models.probe import LayerSpec


class NothingLeftError(Exception):
    """Spares a chunk the rest of its last layer, which nothing reads."""


class PromptPass:
    """Builds a new row and leaves `past` untouched, so a failure loses nothing."""

    def __init__(
        self, past: Row | None, policy: Policy, shapes: list[LayerSpec], context: int | None = None
    ) -> None:
        self.row = Row([], 0, list(past.layers), past.shift) if past else Row([], 0, [])
        self.first = self.position = len(past.ids) if past else 0
        self.tally: Tensor | None = None
        """[tokens]: if set, the attention that each position receives is added to it."""
        self.observed: list[Observed] = [{} for _ in shapes]
        self.awaits_replay = False
        """Whether the cut is left to `settle_all`."""
        self.wants_output = True
        """If not, the call ends in `NothingLeftError` once the last layer has its keys."""
        self.replayed = past.replayed if past else ()
        self.replayed_until = past.settled if past and past.replayed else 0
        self._policy, self._shapes, self._layer = policy, shapes, 0
        self._context = context
        self._settling: Evictor | None = None
        scorer = policy.scorer
        self._observer = Observer(scorer.window, scorer.needs) if scorer else Observer()
        self._rules: dict[int, AttentionParams] = {}

    def end_with(
        self, ids: list[int], forget: range = range(0), whole: int | None = None, guide: int = 0
    ) -> None:
        """Name the sequence up to the cut, before its last call. Until then nothing is cut."""
        self.row.ids, self.row.settled = ids, len(ids)
        self._settling = Evictor(
            self.row,
            self._policy,
            self._shapes,
            forget=forget,
            first=self.first,
            whole=whole,
            guide=guide,
            context=self._context,
        )
        if self._settling.cut is None:
            self._observer, self.observed = Observer(), [{} for _ in self._shapes]
        else:
            self.awaits_replay = "replayed" in self._policy.needs

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        index, end = self._layer, self.position + key.shape[2]
        layers = self.row.layers
        past = layers[index] if index < len(layers) else None
        rule = self._rules[index] = rule._replace(holes=past is not None and past.ragged)
        entries = arriving(query, key, value, self.position)
        counts = tuple(
            key.shape[2] + held for held in (past.counts if past else [0] * key.shape[1])
        )
        if past is not None:
            entries = in_full(past.to(key.device), query.dtype).followed_by(entries)
        layers[index : index + 1] = [PackedKV.of(entries, counts)]
        del past
        queries = query[0].unflatten(0, (len(counts), -1))  # [heads, group, new, dim]
        observed = self.observed[index] = self._observer.watch(
            self.observed[index],
            queries,
            entries.tokens,
            self.position - self.row.shift,
            self._shapes[index].rotary,
        )
        ends_here = not self.wants_output and index == len(self._shapes) - 1
        if not ends_here or "received" in observed:
            output = self._attend(queries, entries, rule, observed.get("received"))
        complete = self._settling and end == len(self.row.ids) + self._settling.guide
        if complete and not self.awaits_replay:
            self._settle(index, entries)
        self._layer = (index + 1) % len(self._shapes)
        if self._layer == 0:
            self.position = end
        if ends_here:
            raise NothingLeftError
        return output.flatten(1, 2)[None]

    def _attend(
        self, queries: Tensor, entries: DenseKV, rule: AttentionParams, received: Tensor | None
    ) -> Tensor:
        if self.tally is None:
            return attend(queries, entries, rule, received)
        fresh = torch.zeros_like(entries.positions, dtype=torch.float32)
        output = attend(queries, entries, rule, fresh)
        positions, amounts = entries.positions.flatten().cpu(), fresh.flatten().cpu()
        self.tally.index_add_(0, positions.clamp(min=0), amounts, alpha=1 / len(fresh))
        if received is not None:
            received += fresh
        return output

    def settle_all(self) -> None:
        self.awaits_replay = False
        for index in range(len(self._shapes)):
            self._settle(index, self.row.layers[index].entries())

    def _settle(self, index: int, entries: DenseKV) -> None:
        observed, rule, self.observed[index] = self.observed[index], self._rules[index], {}
        assert self._settling is not None
        attention = window_attention(observed, entries, rule)
        self._settling.settle(index, entries, rule, observed, attention)


def arriving(query: Tensor, key: Tensor, value: Tensor, first: int) -> DenseKV:
    """A call's [1, heads, new, dim] keys and values, which stand from position `first` on."""
    _, heads, new, _ = key.shape
    positions = torch.arange(first, first + new, dtype=torch.int32, device=key.device)
    parts = key[0].to(query.dtype), value[0].to(query.dtype), positions.expand(heads, -1)
    return DenseKV(*(part.contiguous() for part in parts))


def in_full(lanes: PackedKV, dtype: torch.dtype) -> DenseKV:
    keys, values, positions = lanes.entries()
    return DenseKV(restored(keys, dtype), restored(values, dtype), positions)
