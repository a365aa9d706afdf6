"""Evicts from each layer as it is prefilled, then quantises and renumbers what is kept."""

from collections.abc import Callable
from functools import cache, partial
from itertools import islice

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.rope import renumbered
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.cache.transfer import to_host
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import PER_TOKEN, QueryStats, forecast, window_of
from kvsift.eviction.schedule import Cut, CutSchedule
from kvsift.eviction.scorer import Layer, is_built_in, traits
from kvsift.eviction.selection import EqualHeads, Selection, UnequalHeads

_ROTATED_TOKENS = 1024  # On a CPU, keys are unrotated in blocks, to keep the temporaries small.


class PrefilledLayer:
    """A layer's keys and values before a cut. Several evictors may read the same one."""

    def __init__(
        self, kv: DenseKV, counts: tuple[int, ...], params: AttentionParams, stats: QueryStats
    ) -> None:
        self.kv, self.counts, self.params, self.stats = kv, counts, params, stats
        self.attention: Callable[[int], Tensor] = cache(
            lambda window: attention_weights(window_of(stats)[:, :, -window:], kv, params)
        )
        """Returns the last `window` queries' attention, as [heads, group, window, tokens]."""


def can_cut_together(policy: Policy) -> bool:
    """Returns whether one `Evictor` can take several rows, provided that their marks are equal."""
    if policy.scorer is None or policy.mode.renumber:
        return False
    return is_built_in(policy.scorer) and traits(policy.scorer).is_headwise


class Evictor:
    """Makes one cut, of one sequence or of several whose heads are stacked in each layer."""

    def __init__(
        self,
        schedule: CutSchedule,
        specs: list[LayerSpec],
        rows: list[Snapshot],
        kept: list[int],
        *,
        turn_tokens: int = 0,
        guide: int = 0,
        forget: range = range(0),
    ) -> None:
        """Prepares to cut each of `rows`, which have no layers yet, to its count in `kept`.

        A guide is a copy of the question, prefilled after the row so that its queries score the
        row. `guide` counts its tokens, whose keys are dropped. `turn_tokens` counts the tokens of a
        later turn, and is 0 for a first one. The positions in `forget` are dropped, with no scorer.
        """
        self.rows, self.guide = rows, guide
        self.policy, self._specs, self._forget = schedule.policy, specs, forget
        self._cuts = [Cut(len(row.ids), count) for row, count in zip(rows, kept, strict=True)]
        self.selection: Selection | None = None
        scorer = schedule.policy.scorer
        if scorer is not None and any(cut.kept < cut.length for cut in self._cuts):
            selection = EqualHeads if traits(scorer).sharing is None else UnequalHeads
            self.selection = selection(schedule, specs, self._cuts, turn_tokens, rows[0].pinned)
        self._layers: list[PackedKV] = []
        self._positions_before: list[Tensor] = []
        self._replay_scores: list[Tensor] = []

    @property
    def scores(self) -> bool:
        """Whether the scorer runs. It does not if the sequence fits its budget."""
        return self.selection is not None

    def add(self, index: int, layer: PrefilledLayer) -> None:
        """Scores a layer and copies the tokens that may be kept. Layers must come in order."""
        stop = layer.kv.tokens - self.guide
        # A token that has left the sliding window can never be attended to again.
        spec = self._specs[index]
        reach = spec.reachable(stop)
        columns, kv = slice(stop - reach, stop), layer.kv.span(stop - reach, stop)
        if self.selection is None:
            packed = PackedKV.of(layer.kv, layer.counts).without_last(self.guide).last(reach)
            if self._forget:
                positions = kv.positions[0]  # With no scoring, every head holds the same tokens.
                stays = (positions < self._forget.start) | (positions >= self._forget.stop)
                packed = PackedKV.of(kv.take(stays.nonzero().T.expand(len(layer.counts), -1)))
            self.keep(packed.compact().quantised(spec.stored_bits(self.policy.mode.cache_bits)))
            return
        counts = tuple(min(reach, count - self.guide) for count in layer.counts)
        with torch.autocast(kv.keys.device.type, enabled=False):  # Scores are float32.
            protected = self.selection.protected(kv.positions)
            shown = self._for_scorer(index, layer, columns, protected)
            self.selection.add(shown, protected, counts)
        if "replayed" in self.policy.needs:
            self._replay_scores.append(layer.stats["replayed"][:, columns])
        if self._replay_scores or self.policy.mode.renumber:
            self._positions_before.append(kv.positions.clone())

    def keep(self, layer: PackedKV) -> None:
        """Takes the next layer exactly as it will be stored, in place of `add`."""
        self._layers.append(layer)

    def unread(self) -> list[Tensor]:
        """Returns the tensors whose values the host must read and pass to `finish`."""
        if self.selection is None:
            return []
        return [self.selection.checks.results(), *self.selection.counts()]

    def finish(self, values: list[list[int]]) -> list[Snapshot]:
        """Returns the rows, each with its layers."""
        layers, self._layers = self._layers, []
        if self.selection is not None:
            self.selection.checks.verify(values[0])
            layers = self._for_storage(self.selection.kept(values[1:]))
        for index, row in enumerate(self.rows):
            row.layers = [layer.row(index, len(self.rows)) for layer in layers]
        return self.rows

    def _for_storage(self, layers: list[PackedKV]) -> list[PackedKV]:
        row, mode = self.rows[0], self.policy.mode
        if self._replay_scores:  # A later replay covers only the new tokens, and reuses these.
            row.replayed = tuple(
                map(_scores_of_kept, layers, self._positions_before, self._replay_scores)
            )
        old_shift = row.shift
        if mode.renumber:  # The next token's position id then equals the number of tokens kept.
            row.shift = len(row.ids) - self._cuts[0].kept
        for index, spec in enumerate(self._specs):
            layers[index] = layers[index].quantised(spec.stored_bits(mode.cache_bits))
            if mode.renumber:
                assert spec.rope is not None
                before, step = self._positions_before[index], old_shift - row.shift
                layers[index] = renumbered(layers[index], before, step, spec.rope)
        return layers

    def _unrotated(self, spec: LayerSpec, keys: Tensor, positions: Tensor) -> Tensor:
        if spec.rope is None:
            return keys.to(torch.float32, copy=True)
        if self.policy.mode.renumber:  # The keys were rotated to consecutive positions.
            end = len(self.rows[0].ids) - self.rows[0].shift
            positions = torch.arange(end - keys.shape[1], end, device=keys.device)
        if not keys.is_cpu or keys.shape[1] <= 2 * _ROTATED_TOKENS:
            return spec.rope.rotate(keys, -positions)
        unrotated = torch.empty_like(
            keys, dtype=torch.float32, memory_format=torch.contiguous_format
        )
        for start in range(0, keys.shape[1], _ROTATED_TOKENS):
            block = slice(start, start + _ROTATED_TOKENS)
            unrotated[:, block] = spec.rope.rotate(keys[:, block], -positions[..., block])
        return unrotated

    def _for_scorer(
        self, index: int, layer: PrefilledLayer, columns: slice, protected: Tensor
    ) -> Layer:
        assert self.selection is not None
        assert self.policy.scorer is not None
        window, needs, stats = self.policy.scorer.window, self.policy.needs, layer.stats
        keys, values, positions = layer.kv.span(columns.start, columns.stop).with_values
        candidates, spec, rows = ~protected, self._specs[index], self.rows
        if layer.params.window is not None or layer.params.padding:
            candidates &= layer.params.visible(self.selection.lengths(positions), positions)
        needed: dict[str, object] = {
            name: stats[name][:, columns] for name in PER_TOKEN if name in needs
        }
        if "forecast" in needs and spec.rope is not None:
            next_position = len(rows[0].ids) - rows[0].shift
            needed["forecast"] = forecast(stats, next_position, layer.params.scale, spec.rope)
        needed |= {
            "copying": lambda: spec.copying().tile(len(rows)),
            "gate": spec.gate,
            "unrotated": partial(self._unrotated, spec, keys, positions),
        }
        return Layer(
            index=index,
            budget=self.selection.plan[index],
            keys=keys,
            values=values,
            positions=positions,
            candidates=candidates,
            _attend=(lambda: layer.attention(window)[..., columns]) if window else None,
            _needed=needed,
            _checks=self.selection.checks,
        )


def finish_all(evictors: list[Evictor]) -> list[Snapshot]:
    """Returns every evictor's rows in order, with a single wait for the device."""
    unread = [evictor.unread() for evictor in evictors]
    values = iter(to_host([tensor for tensors in unread for tensor in tensors]))
    return [
        row
        for evictor, tensors in zip(evictors, unread, strict=True)
        for row in evictor.finish(list(islice(values, len(tensors))))
    ]


def _scores_of_kept(kept: PackedKV, positions: Tensor, scores: Tensor) -> Tensor:
    """Returns the kept tokens' [slots, 2] scores, out of [heads, tokens, 2] at `positions`."""
    heads = kept.per_token(torch.arange(len(kept.counts), device=kept.device))
    return scores[heads, kept.columns_among(positions)]
