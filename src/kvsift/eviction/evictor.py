"""Evicts from each layer of a sequence after prefill, then quantises and renumbers what is kept."""

from collections.abc import Callable
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.dense import DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.rope import renumbered
from kvsift.cache.snapshot import RecurrentState, Snapshot
from kvsift.cache.spec import LayerSpec, token_bytes
from kvsift.cache.transfer import to_host
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import PER_TOKEN, QueryStats, forecast, window_of
from kvsift.eviction.scorer import Layer
from kvsift.eviction.selection import Selection


class PrefilledLayer:
    """A layer that holds a whole prompt. Several evictors may take from the same one."""

    def __init__(
        self, kv: DenseKV, counts: tuple[int, ...], params: AttentionParams, stats: QueryStats
    ) -> None:
        self.kv, self.counts, self.params, self.stats = kv, counts, params, stats
        self.attention: Callable[[int], Tensor] = cache(
            lambda window: attention_weights(window_of(stats)[:, :, -window:], kv, params)
        )
        """Of the last `window` queries: [heads, group, window, tokens]"""


class Evictor:
    def __init__(
        self,
        ids: list[int],
        policy: Policy,
        specs: list[LayerSpec],
        *,
        shift: int = 0,
        forget: range = range(0),
        first: int = 0,
        whole: int | None = None,
        guide: int = 0,
        context: int | None = None,
        pinned: tuple[range, ...] = (),
    ) -> None:
        """The tokens of `ids` are new from `first` on.

        For a chunk, `whole` is the prompt's length. `guide` tokens then follow `ids` in each layer:
        their queries score the chunk, and their keys are dropped.
        """
        self.ids, self.guide = ids, guide
        self.state: RecurrentState = {}
        self._policy, self._specs, self._shift, self._forget = policy, specs, shift, forget
        sizes = whole or len(ids), token_bytes(specs, policy.mode.cache_bits)
        self._budget, self._pinned = policy.tokens(*sizes), pinned
        self._is_wide = bool(policy.widest) and policy.in_one_stage.tokens(*sizes) < len(ids)
        self._selection: Selection | None = None
        if policy.scorer is not None and self._budget < len(ids):
            later = len(ids) - first if first and whole is None else 0
            self._selection = Selection.of(
                policy.scorer, specs, self._budget, len(ids), later, pinned
            )
            self._selection.longest = policy.longest_head(self._budget, context)
        self._layers: list[PackedKV] = []
        self._positions: list[Tensor] = []  # Each layer's, before eviction.
        self._replay_scores: list[Tensor] = []

    @property
    def scores(self) -> bool:
        """False where the sequence fits its budget."""
        return self._selection is not None

    def add(self, index: int, layer: PrefilledLayer) -> None:
        stop = layer.kv.tokens - self.guide
        # What has slid out of the window can never be attended to again.
        reach = self._specs[index].reachable(stop)
        columns, kv = slice(stop - reach, stop), layer.kv.span(stop - reach, stop)
        if self._selection is None:
            packed = PackedKV.of(layer.kv, layer.counts).without_last(self.guide).last(reach)
            if self._forget:
                at = kv.positions[0]  # With no scoring, every head holds the same tokens.
                stays = (at < self._forget.start) | (at >= self._forget.stop)
                packed = PackedKV.of(kv.take(stays.nonzero().T.expand(len(layer.counts), -1)))
            self.keep(self._stored(packed.compact()))
            return
        counts = tuple(min(reach, count - self.guide) for count in layer.counts)
        with torch.autocast(kv.keys.device.type, enabled=False):  # Scores are float32.
            protected = self._selection.protected(kv.positions)
            shown = self._for_scorer(index, layer, columns, protected)
            self._selection.add(shown, protected, counts)
        if "replayed" in self._policy.needs:
            self._replay_scores.append(layer.stats["replayed"][:, columns])
        if self._replay_scores or self._policy.mode.renumber:
            self._positions.append(kv.positions.clone())

    def keep(self, layer: PackedKV) -> None:
        """In place of `add`, for a layer that is already as it will be stored."""
        self._layers.append(layer)

    def unread(self) -> list[Tensor]:
        """What `finish` needs from the device."""
        if self._selection is None:
            return []
        return [self._selection.checks.results(), *self._selection.counts()]

    def finish(self, read: list[list[int]]) -> Snapshot:
        result = Snapshot(self.ids, len(self.ids), self._layers, self._shift, state=self.state)
        result.pinned, result.is_wide = self._pinned, self._is_wide
        if self._selection is None:
            return result
        self._selection.checks.verify(read[0])
        layers = result.layers = self._selection.kept(read[1:])
        if self._replay_scores:  # A later replay covers only what is new, and reuses these.
            result.replayed = tuple(map(_of_kept, layers, self._positions, self._replay_scores))
        if self._policy.mode.renumber:  # The next token stands at the budget, in every head.
            result.shift = len(self.ids) - self._budget
        for index, spec in enumerate(self._specs):
            layers[index] = self._stored(layers[index])
            if self._policy.mode.renumber:
                assert spec.rope is not None
                step = self._shift - result.shift
                layers[index] = renumbered(layers[index], self._positions[index], step, spec.rope)
        return result

    def _stored(self, layer: PackedKV) -> PackedKV:
        return layer.quantised(self._policy.mode.cache_bits)

    def _unrotated(self, spec: LayerSpec, keys: Tensor, positions: Tensor) -> Tensor:
        if spec.rope is None:
            return keys.float()
        if self._policy.mode.renumber:  # Their gaps have been closed.
            end = len(self.ids) - self._shift
            positions = torch.arange(end - keys.shape[1], end, device=keys.device)
        return spec.rope.rotate(keys, -positions)

    def _for_scorer(
        self, index: int, layer: PrefilledLayer, columns: slice, protected: Tensor
    ) -> Layer:
        assert self._selection is not None
        assert self._policy.scorer is not None
        window, needs, stats = self._policy.scorer.window, self._policy.needs, layer.stats
        keys, values, positions = layer.kv.span(columns.start, columns.stop).with_values
        candidates, seen = ~protected, len(self.ids)
        if layer.params.window is not None or layer.params.padding:
            candidates &= layer.params.visible(positions.new_full((), seen), positions)
        needed: dict[str, object] = {n: stats[n][:, columns] for n in PER_TOKEN if n in needs}
        if "forecast" in needs and (rope := self._specs[index].rope) is not None:
            needed["forecast"] = forecast(stats, seen - self._shift, layer.params.scale, rope)
        needed |= {"copying": self._specs[index].copying, "gate": self._specs[index].gate}
        needed["unrotated"] = partial(self._unrotated, self._specs[index], keys, positions)
        return Layer(
            index=index,
            budget=self._selection.plan[index],
            keys=keys,
            values=values,
            positions=positions,
            candidates=candidates,
            _attend=(lambda: layer.attention(window)[..., columns]) if window else None,
            _needed=needed,
            _checks=self._selection.checks,
        )


def finish_all(evictors: list[Evictor]) -> list[Snapshot]:
    """What each kept, with a single wait for the device."""
    unread = [evictor.unread() for evictor in evictors]
    read = iter(to_host([tensor for own in unread for tensor in own]))
    pairs = zip(evictors, unread, strict=True)
    return [evictor.finish(list(islice(read, len(own)))) for evictor, own in pairs]


def _of_kept(kept: PackedKV, positions: Tensor, scores: Tensor) -> Tensor:
    """[heads, tokens, 2] scores at those positions -> [kept slots, 2]"""
    heads = kept.of_each_token(torch.arange(len(kept.counts), device=kept.device))
    return scores[heads, kept.columns_among(positions)]
