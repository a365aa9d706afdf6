"""Chooses which tokens stay, layer by layer, as a forward pass reaches them.

Several sequences can be cut at once. Their heads are then stacked, so that every tensor has
[rows * heads] where a single sequence has [heads].
"""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.layer import PAD, DenseKV, PackedKV
from kvsift.cache.spec import LayerSpec
from kvsift.cache.transfer import to_device
from kvsift.errors import KvsiftError
from kvsift.eviction.options import tokens_in
from kvsift.eviction.ranking import DROP, KEEP, LOWEST_RANK, among_best, in_tiers, ranks_of
from kvsift.eviction.schedule import Cut, CutSchedule
from kvsift.eviction.scorer import Layer, ScoreChecks, checked_scores, traits
from kvsift.eviction.shares import proportional_shares, round_keeping_total
from kvsift.eviction.survivors import Survivors


class Selection(ABC):
    """Holds the tokens that may still be kept. Nothing in `add` waits for the device."""

    copies_vectors = True
    """If False, only positions are kept, for a caller that gathers the keys and values itself."""

    def __init__(
        self,
        schedule: CutSchedule,
        specs: list[LayerSpec],
        cuts: list[Cut],
        turn_tokens: int,
        pinned: tuple[range, ...],
    ) -> None:
        """Plans each layer's budget. `cuts` has one entry a row; see `Evictor` for the rest."""
        scorer = schedule.policy.scorer
        assert scorer is not None
        length, budget = max(cuts, key=lambda cut: cut.kept)
        plan, marked = [budget] * len(specs), tokens_in(pinned)
        if not schedule.policy.shares_across_layers:
            unmarked = scorer.allocate(budget - marked, length, len(specs))
            plan = [marked + count for count in unmarked]
        if len(plan) != len(specs):
            raise KvsiftError(f"allocate() gave {len(plan)} budgets for {len(specs)} layers.")
        self._scorer, self._specs, self._cuts, self._pinned = scorer, specs, cuts, pinned
        fixed, later_window = scorer.sinks + marked, traits(scorer).later_window
        self._window = max(scorer.window, min(later_window, turn_tokens, (budget - fixed) // 2))
        self._least = max(1, self._window + fixed)
        self._longest = schedule.longest_head(budget)
        self._shortfalls = np.array([budget - cut.kept for cut in cuts])
        self.plan = [max(self._least, count) for count in plan]
        """Each layer's budget, for the row that keeps the most."""
        self.checks = ScoreChecks()
        lengths = [cut.length for cut in cuts]
        self._lengths = cache(
            lambda heads, device: to_device(np.repeat(lengths, heads)[:, None], device, torch.int32)
        )

    def lengths(self, positions: Tensor) -> Tensor:
        """Returns [rows * heads, 1]: the length of each head's sequence."""
        return self._lengths(len(positions) // len(self._cuts), positions.device)

    def protected(self, positions: Tensor) -> Tensor:
        """Returns the mask of the window, the sinks and the marked tokens among `positions`."""
        protected = positions >= (self.lengths(positions) - self._window).clamp_(min=0)
        for span in self._pinned:
            protected |= (positions >= span.start) & (positions < span.stop)
        sinks = self._scorer.sinks
        return protected | ((positions < sinks) & (positions != PAD)) if sinks else protected

    def add(self, layer: Layer, protected: Tensor, counts: tuple[int, ...]) -> None:
        """Scores the next layer, whose heads hold `counts` tokens besides padding."""
        # A token that is neither a candidate nor protected is padding, or out of a sliding window.
        tiers = (layer.candidates.to(torch.int8) + DROP).masked_fill_(protected, KEEP)
        self._add(layer, checked_scores(self._scorer, layer), tiers, counts)

    @abstractmethod
    def _add(
        self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]
    ) -> None: ...

    def _kv_of(self, layer: Layer) -> DenseKV:
        if not self.copies_vectors:
            return DenseKV(layer.keys[..., :0], layer.keys[..., :0], layer.positions)
        values = layer.values[..., : self._specs[layer.index].value_dim]  # MLA caches no values.
        return DenseKV(layer.keys, values, layer.positions)

    def counts(self) -> list[Tensor]:
        """Returns the tensors whose values the host must read and pass to `kept`."""
        return []

    @abstractmethod
    def kept(self, counts: list[list[int]]) -> list[PackedKV]: ...


class _RankedLayer(NamedTuple):
    kv: DenseKV
    ranks: Tensor  # [heads, tokens]
    counts: tuple[int, ...]

    def best(self, limits: list[int]) -> "_RankedLayer":
        """Returns a copy with each head's best tokens, up to its limit."""
        width, is_ragged = min(max(limits), self.kv.tokens), min(limits) < max(limits)
        columns = self.ranks.topk(width, sorted=is_ragged).indices
        if is_ragged:  # Columns past a head's limit sort to its front, where `counts` omits them.
            places = torch.arange(width, device=columns.device)
            columns *= places < to_device(limits, columns.device)[:, None]
        columns = columns.sort().values
        counts = tuple(map(min, limits, self.counts))
        return _RankedLayer(self.kv.take(columns), self.ranks.gather(1, columns), counts)


class EqualHeads(Selection):
    """Every head of a layer keeps the same number of tokens."""

    _layers: tuple[_RankedLayer, ...] = ()
    _preferences: tuple[float, ...] = ()
    _caps: tuple[int, ...] = ()

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]) -> None:
        ranks = in_tiers(ranks_of(scores), tiers)
        if min(counts) < max(counts):
            ranks.masked_fill_(layer.positions == PAD, LOWEST_RANK)
        layers = [*self._layers, _RankedLayer(self._kv_of(layer), ranks, counts)]
        self._layers = ()
        budgets = self._budgets(layer)
        for back in range(-len(layers), 0):
            budget, heads = budgets[back], self._specs[layer.index + 1 + back].heads
            # The new layer is copied in any case, since it may be a view of something longer.
            if min(budget, self._longest) < layers[back].kv.tokens or back == -1:
                limits = (budget - self._shortfalls).clip(max=self._longest)
                layers[back] = layers[back].best(limits.repeat(heads).tolist())
        self._layers = tuple(layers)

    def pop_layer(self) -> DenseKV:
        """Removes the one layer added so far. A row that keeps fewer tokens has filler in front."""
        (layer,), self._layers = self._layers, ()
        return layer.kv

    def kept(self, counts: list[list[int]]) -> list[PackedKV]:
        layers, self._layers = self._layers, ()
        return [PackedKV.of(layer.kv, layer.counts).compact() for layer in layers]

    def _budgets(self, layer: Layer) -> list[int]:
        preference = self._scorer.preference(layer)
        if preference is None:
            return self.plan[: layer.index + 1]
        if not 0 <= preference < math.inf:
            self.checks.verify(self.checks.results().tolist())
            raise KvsiftError(f"Layer {layer.index} has a preference of {preference}.")
        self._preferences += (preference,)
        self._caps += (max(0, layer.keys.shape[1] - self._least),)
        spare = sum(self.plan) - self._least * len(self.plan)
        shares = proportional_shares(spare, self._preferences, self._caps)
        if len(shares) == len(self.plan):
            return [self._least + count for count in round_keeping_total(shares)]
        # Shares only fall as layers join, so rounding up never drops what the last layer allows.
        return [self._least + math.ceil(share) for share in shares]


class UnequalHeads(Selection):
    """Tokens compete across heads. Ties go to the earlier layer, head and token."""

    _contests: tuple[Survivors, ...] = ()  # Each layer has one, unless layers share the budget.

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]) -> None:
        sharing = traits(self._scorer).sharing
        assert sharing is not None
        if not sharing.across_layers:
            if self._scorer.preference(layer) is not None:
                raise KvsiftError(
                    "ada needs each layer's budget in advance, and this scorer's layers share "
                    "theirs as they go. Use global in place of ada."
                )
            self._begin_contest(slice(layer.index, layer.index + 1), layer.keys)
        elif not self._contests:
            self._begin_contest(slice(None), layer.keys)
        survivors = self._contests[-1]
        by_score = ranks_of(scores.reshape(len(self._cuts), -1), survivors.offered).view_as(scores)
        ranks = in_tiers(by_score, tiers)
        # Each head is guaranteed its floor, and one token even if none is within its window.
        floor = self._least + int(sharing.floor * (layer.budget - self._least))
        stays = among_best(ranks, floor) & (tiers != DROP)
        stays |= ranks == ranks.amax(dim=1, keepdim=True)
        ranks = in_tiers(by_score, tiers.masked_fill(stays, KEEP))
        if ranks.shape[1] > self._longest:
            ranks = ranks.where(among_best(ranks, self._longest), LOWEST_RANK)
        survivors.offer(self._kv_of(layer), ranks)

    def counts(self) -> list[Tensor]:
        return [survivors.counts() for survivors in self._contests]

    def kept(self, counts: list[list[int]]) -> list[PackedKV]:
        contests, self._contests = self._contests, ()
        return [layer for layers in map(Survivors.layers, contests, counts) for layer in layers]

    def _begin_contest(self, layers: slice, keys: Tensor) -> None:
        specs, plan = self._specs[layers], self.plan[layers]
        capacities = [
            min(
                sum(spec.heads * (n - shortfall) for spec, n in zip(specs, plan, strict=True)),
                sum(spec.heads * spec.reachable(cut.length) for spec in specs),
            )
            for cut, shortfall in zip(self._cuts, self._shortfalls.tolist(), strict=True)
        ]
        dims = max(spec.key_dim for spec in specs), max(spec.value_dim for spec in specs)
        self._contests += (Survivors(capacities, *dims, like=keys),)
