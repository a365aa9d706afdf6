"""What becomes of each layer once it holds the whole prompt: cut, packed and renumbered."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.codec import encoded_lanes
from kvsift.cache.dense import HOLE, DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.rope import renumbered
from kvsift.cache.sequence import Row
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import PER_TOKEN, Observed, forecast
from kvsift.eviction.scorer import Layer
from kvsift.eviction.selection import Cut
from kvsift.models.probe import LayerSpec, token_bytes

WindowAttention = Callable[[int], Tensor]
"""A window's size -> [heads, group, window, tokens]"""


def window_attention(
    observed: Observed, entries: DenseKV, rule: AttentionParams
) -> WindowAttention:
    return cache(lambda n: attention_weights(observed["window"][:, :, -n:].float(), entries, rule))


class Evictor:
    def __init__(
        self,
        row: Row,
        policy: Policy,
        shapes: list[LayerSpec],
        *,
        forget: range = range(0),
        first: int = 0,
        whole: int | None = None,
        guide: int = 0,
        context: int | None = None,
    ) -> None:
        """It replaces the layers of `row`, whose tokens are new from `first` on.

        For a chunk, `whole` is the prompt's length. `guide` tokens then follow the row's, to be
        observed and dropped.
        """
        self.row, self.guide, self.cut = row, guide, None
        self._policy, self._shapes, self._forget = policy, shapes, forget
        seen = len(row.ids)
        self._budget = policy.tokens(whole or seen, token_bytes(shapes, policy.mode.cache_bits))
        if policy.scorer is not None and self._budget < seen:
            later = seen - first if first and whole is None else 0
            self.cut = Cut.of(policy.scorer, self._budget, policy.least, seen, later, len(shapes))
            self.cut.longest = policy.longest_head(self._budget, context)
        self._uncut: list[Tensor] = []  # Each layer's positions, for what must wait for the last.
        self._replay_scores: list[Tensor] = []

    def settle(
        self,
        index: int,
        entries: DenseKV,
        rule: AttentionParams,
        observed: Observed,
        attention: WindowAttention,
    ) -> None:
        """Cut a layer that holds the whole sequence, which is `entries`."""
        layers, stop = self.row.layers, entries.tokens - self.guide
        # What has slid out of the window can never be attended to again.
        reach = self._shapes[index].reachable(stop)
        layers[index] = layers[index].without_last(self.guide).last(reach)
        columns, live = slice(stop - reach, stop), entries.span(stop - reach, stop)
        kept: dict[int, Tensor] = {}
        if self.cut is not None:
            with torch.autocast(live.keys.device.type, enabled=False):  # Scores are float32.
                kept = self.cut.add(self._as_layer(index, live, rule, observed, attention, columns))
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
        if self.cut is None or not (replays or self._policy.mode.renumber):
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
        live: DenseKV,
        rule: AttentionParams,
        observed: Observed,
        attention: WindowAttention,
        columns: slice,
    ) -> Layer:
        assert self.cut is not None
        assert self._policy.scorer is not None
        seen, window, needs = len(self.row.ids), self._policy.scorer.window, self._policy.needs
        visible = rule.visible(live.positions.new_full((), seen), live.positions)
        needed: dict[str, object] = {n: observed[n][:, columns] for n in PER_TOKEN if n in needs}
        if "forecast" in needs and (rotary := self._shapes[index].rotary) is not None:
            needed["forecast"] = forecast(observed, seen - self.row.shift, rule.scale, rotary)
        return Layer(
            index=index,
            budget=self.cut.plan[index],
            keys=live.keys,
            values=live.values,
            positions=live.positions,
            candidates=visible & ~self.cut.protected(live.positions),
            _attend=(lambda: attention(window)[..., columns]) if window else None,
            _needed=needed,
        )

    def _remember_replay(self) -> None:
        """A later cut replays only what is new, and judges the rest by these."""

        def of_kept(lanes: PackedKV, before: Tensor, scores: Tensor) -> Tensor:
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
