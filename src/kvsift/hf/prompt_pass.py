"""One sequence's new tokens on their way through the layers: attend, observe, cut."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kvsift.cache.eight_bit import encoded_lanes, restored
from kvsift.cache.entries import HOLE, Entries
from kvsift.cache.lanes import Lanes
from kvsift.cache.prompt_attention import attend, attention_weights
from kvsift.cache.rotary import renumbered
from kvsift.cache.row import Row
from kvsift.cache.rule import Rule
from kvsift.hf.observer import PER_TOKEN, Observed, Observer, forecast
from kvsift.hf.probe import LayerShape, token_bytes
from kvsift.keep.cut import Cut
from kvsift.keep.policy import Policy
from kvsift.keep.scorer import Layer

WindowAttention = Callable[[int], Tensor]
"""A window's size -> [heads, group, window, tokens]"""


class PromptPass:
    """Builds a new row and leaves `past` untouched, so a failure loses nothing."""

    def __init__(self, past: Row | None, policy: Policy, shapes: list[LayerShape]) -> None:
        self.row = Row([], 0, list(past.layers), past.shift) if past else Row([], 0, [])
        self.first = self.position = len(past.ids) if past else 0
        self.tally: Tensor | None = None
        """[tokens]: if set, the attention that each position receives is added to it."""
        self.observed: list[Observed] = [{} for _ in shapes]
        self.awaits_replay = False
        """Whether the cut is left to `settle_all`."""
        self.replayed = past.replayed if past else ()
        self.replayed_until = past.settled if past and past.replayed else 0
        self._policy, self._shapes, self._layer = policy, shapes, 0
        self._cut: Cut | None = None
        self._forget, self._guide, self._budget = range(0), 0, 0
        scorer = policy.scorer
        self._observer = Observer(scorer.window, scorer.needs) if scorer else Observer()
        self._rules: dict[int, Rule] = {}
        self._uncut: list[Tensor] = []  # Each layer's positions, for what must wait for the last.
        self._replay_scores: list[Tensor] = []

    def end_with(
        self, ids: list[int], forget: range = range(0), whole: int | None = None, guide: int = 0
    ) -> None:
        """Name the sequence up to the cut, before its last call. Until then nothing is cut.

        For a chunk, `whole` is the prompt's length. `guide` tokens then follow `ids`, to be
        observed and dropped.
        """
        self.row.ids, self.row.settled = ids, len(ids)
        self._forget, self._guide = forget, guide
        policy, shapes = self._policy, self._shapes
        self._budget = policy.tokens(whole or len(ids), token_bytes(shapes, policy.mode.cache_bits))
        if policy.scorer is not None and self._budget < len(ids):
            later = len(ids) - self.first if self.first and whole is None else 0
            self._cut = Cut.of(
                policy.scorer, self._budget, policy.least, len(ids), later, len(shapes)
            )
            self.awaits_replay = "replayed" in policy.scorer.needs
        else:
            self._observer, self.observed = Observer(), [{} for _ in shapes]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        index, end = self._layer, self.position + key.shape[2]
        layers = self.row.layers
        past = layers[index] if index < len(layers) else None
        rule = self._rules[index] = rule._replace(holes=past is not None and past.ragged)
        entries = arriving(query, key, value, self.position)
        counts = tuple(
            key.shape[2] + held for held in (past.counts if past else [0] * key.shape[1])
        )
        if past is not None:
            entries = in_full(past, query.dtype).followed_by(entries)
        layers[index : index + 1] = [Lanes.of(entries, counts)]
        del past
        queries = query[0].unflatten(0, (len(counts), -1))  # [heads, group, new, dim]
        observed = self.observed[index] = self._observer.watch(
            self.observed[index],
            queries,
            entries.tokens,
            self.position - self.row.shift,
            self._shapes[index].rotary,
        )
        output = self._attend(queries, entries, rule, observed.get("received"))
        if end == len(self.row.ids) + self._guide and not self.awaits_replay:
            self._settle_own(index, entries)
        self._layer = (index + 1) % len(self._shapes)
        if self._layer == 0:
            self.position = end
        return output.flatten(1, 2)[None]

    def _attend(
        self, queries: Tensor, entries: Entries, rule: Rule, received: Tensor | None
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
            self._settle_own(index, self.row.layers[index].entries())

    def _settle_own(self, index: int, entries: Entries) -> None:
        observed, rule, self.observed[index] = self.observed[index], self._rules[index], {}
        self.settle(index, entries, rule, observed, window_attention(observed, entries, rule))

    def settle(
        self,
        index: int,
        entries: Entries,
        rule: Rule,
        observed: Observed,
        attention: WindowAttention,
    ) -> None:
        """Cut a layer that holds the whole sequence, which is `entries`."""
        layers, stop = self.row.layers, entries.tokens - self._guide
        # What has slid out of the window can never be attended to again.
        reach = self._shapes[index].reachable(stop)
        layers[index] = layers[index].without_last(self._guide).last(reach)
        columns, live = slice(stop - reach, stop), entries.span(stop - reach, stop)
        kept: dict[int, Tensor] = {}
        if self._cut is not None:
            with torch.autocast(live.keys.device.type, enabled=False):  # Scores are float32.
                kept = self._cut.add(
                    self._as_layer(index, live, rule, observed, attention, columns)
                )
        elif self._forget:
            at = live.positions[0]  # With no cut, every head holds the same tokens.
            stays = (at < self._forget.start) | (at >= self._forget.stop)
            kept = {index: stays.nonzero().T.expand(len(live.positions), -1)}
        for shrinking, indices in kept.items():
            layers[shrinking] = layers[shrinking].take(indices)
        layers[index] = layers[index].compact()
        if self._policy.mode.cache_bits:
            layers[index] = encoded_lanes(layers[index])
        replays = "replayed" in self._policy.needs
        if self._cut is None or not (replays or self._policy.mode.renumber):
            return
        self._uncut.append(live.positions.clone())
        if replays:
            self._replay_scores.append(observed["replayed"][:, columns])
        if len(self._uncut) == len(self._shapes):
            if replays:
                self._remember_replay()
            if self._policy.mode.renumber:
                self._renumber()

    def _as_layer(
        self,
        index: int,
        live: Entries,
        rule: Rule,
        observed: Observed,
        attention: WindowAttention,
        columns: slice,
    ) -> Layer:
        assert self._cut is not None
        seen, window, needs = len(self.row.ids), self._observer.window, self._observer.needs
        visible = rule.visible(live.positions.new_full((), seen), live.positions)
        needed: dict[str, object] = {n: observed[n][:, columns] for n in PER_TOKEN if n in needs}
        if "forecast" in needs and (rotary := self._shapes[index].rotary) is not None:
            needed["forecast"] = forecast(observed, seen - self.row.shift, rule.scale, rotary)
        return Layer(
            index=index,
            budget=self._cut.plan[index],
            keys=live.keys,
            values=live.values,
            positions=live.positions,
            candidates=visible & ~self._cut.protected(live.positions),
            _attend=(lambda: attention(window)[..., columns]) if window else None,
            _needed=needed,
        )

    def _remember_replay(self) -> None:
        """A later cut replays only what is new, and judges the rest by these."""

        def of_kept(lanes: Lanes, before: Tensor, scores: Tensor) -> Tensor:
            kept = lanes.entries()
            slots = kept.slots_among(before)[..., None]
            return scores.take_along_dim(slots, dim=1)[kept.positions != HOLE]

        self.row.replayed = tuple(map(of_kept, self.row.layers, self._uncut, self._replay_scores))

    def _renumber(self) -> None:
        """The next token is to stand at the budget, whatever each head holds."""
        row, shift = self.row, len(self.row.ids) - self._budget
        for index, (before, shape) in enumerate(zip(self._uncut, self._shapes, strict=True)):
            assert shape.rotary is not None
            row.layers[index] = renumbered(
                row.layers[index], before, row.shift - shift, shape.rotary
            )
        row.shift = shift


def arriving(query: Tensor, key: Tensor, value: Tensor, first: int) -> Entries:
    """A call's [1, heads, new, dim] keys and values, which stand from position `first` on."""
    _, heads, new, _ = key.shape
    positions = torch.arange(first, first + new, dtype=torch.int32, device=key.device)
    parts = key[0].to(query.dtype), value[0].to(query.dtype), positions.expand(heads, -1)
    return Entries(*(part.contiguous() for part in parts))


def in_full(lanes: Lanes, dtype: torch.dtype) -> Entries:
    keys, values, positions = lanes.entries()
    return Entries(restored(keys, dtype), restored(values, dtype), positions)


def window_attention(observed: Observed, entries: Entries, rule: Rule) -> WindowAttention:
    return cache(lambda n: attention_weights(observed["window"][:, :, -n:].float(), entries, rule))
