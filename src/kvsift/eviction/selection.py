"""Choosing one sequence's tokens, layer by layer, as its prompt passes through the model."""

import math
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.dense import PAD, DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.spec import LayerSpec
from kvsift.errors import KvsiftError
from kvsift.eviction.marks import tokens_in
from kvsift.eviction.ranking import DROP, KEEP, LOWEST_RANK, among_best, in_tiers, ranks_of
from kvsift.eviction.scorer import Layer, ScoreChecks, Scorer, checked_scores, traits
from kvsift.eviction.shares import proportional_shares, round_keeping_total
from kvsift.eviction.survivors import Survivors


class Selection(ABC):
    """Holds the tokens that may yet be kept. Nothing in `add` waits for the device."""

    longest = sys.maxsize
    """The most that one head may keep."""

    def __init__(
        self,
        scorer: Scorer,
        specs: list[LayerSpec],
        budget: int,
        seen: int,
        new: int,
        pinned: tuple[range, ...],
    ) -> None:
        """`new` counts the tokens of a later turn, and is 0 for a first one."""
        sharing, later_window = traits(scorer).sharing, traits(scorer).later_window
        plan, marked = [budget] * len(specs), tokens_in(pinned)
        if sharing is None or not sharing.across_layers:
            plan = [marked + own for own in scorer.allocate(budget - marked, seen, len(specs))]
        if len(plan) != len(specs):
            raise KvsiftError(f"allocate() gave {len(plan)} budgets for {len(specs)} layers.")
        self._pinned, fixed = pinned, scorer.sinks + marked
        self._window = max(scorer.window, min(later_window, new, (budget - fixed) // 2))
        self._least = max(1, self._window + fixed)
        self._scorer, self._specs, self._seen = scorer, specs, seen
        self.plan = [max(self._least, count) for count in plan]
        self.checks = ScoreChecks()

    @staticmethod
    def of(
        scorer: Scorer,
        specs: list[LayerSpec],
        budget: int,
        seen: int,
        new: int,
        pinned: tuple[range, ...],
    ) -> "Selection":
        kind = EqualHeads if traits(scorer).sharing is None else UnequalHeads
        return kind(scorer, specs, budget, seen, new, pinned)

    def protected(self, positions: Tensor) -> Tensor:
        """[heads, tokens] positions -> the mask of the window, the sinks and what is marked."""
        recent = positions >= max(0, self._seen - self._window)
        for span in self._pinned:
            recent |= (positions >= span.start) & (positions < span.stop)
        sinks = self._scorer.sinks
        return recent | ((positions < sinks) & (positions != PAD)) if sinks else recent

    def add(self, layer: Layer, protected: Tensor, counts: tuple[int, ...]) -> None:
        """Score the next layer, whose heads hold `counts` tokens besides padding."""
        # A token that is neither has slid out of this layer's window, and goes first.
        tiers = (layer.candidates.to(torch.int8) + DROP).masked_fill_(protected, KEEP)
        self._add(layer, checked_scores(self._scorer, layer), tiers, counts)

    @abstractmethod
    def _add(
        self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]
    ) -> None: ...

    def _kv_of(self, layer: Layer) -> DenseKV:
        values = layer.values[..., : self._specs[layer.index].value_dim]  # A latent has none.
        return DenseKV(layer.keys, values, layer.positions)

    def counts(self) -> list[Tensor]:
        """What the host must read from the device before `kept`."""
        return []

    @abstractmethod
    def kept(self, counts: list[list[int]]) -> list[PackedKV]: ...


class _Ranked(NamedTuple):
    kv: DenseKV
    ranks: Tensor  # [heads, tokens]
    counts: tuple[int, ...]

    def best(self, count: int) -> "_Ranked":
        columns = self.ranks.topk(min(count, self.kv.tokens), sorted=False).indices.sort().values
        counts = tuple(min(count, own) for own in self.counts)
        return _Ranked(self.kv.take(columns), self.ranks.gather(1, columns), counts)


class EqualHeads(Selection):
    """The heads of a layer keep as many as each other."""

    def __init__(
        self,
        scorer: Scorer,
        specs: list[LayerSpec],
        budget: int,
        seen: int,
        new: int,
        pinned: tuple[range, ...],
    ) -> None:
        super().__init__(scorer, specs, budget, seen, new, pinned)
        self._layers: list[_Ranked] = []
        self._preferences: list[float] = []
        self._caps: list[int] = []

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]) -> None:
        ranks = in_tiers(ranks_of(scores), tiers)
        if min(counts) < max(counts):
            ranks.masked_fill_(layer.positions == PAD, LOWEST_RANK)
        self._layers.append(_Ranked(self._kv_of(layer), ranks, counts))
        for index, budget in enumerate(self._budgets(layer)):
            count = min(budget, self.longest)
            # The new layer is copied in any case, since it may be a view of something longer.
            if count < self._layers[index].kv.tokens or index == layer.index:
                self._layers[index] = self._layers[index].best(count)

    def kept(self, counts: list[list[int]]) -> list[PackedKV]:
        layers, self._layers = self._layers, []
        return [PackedKV.of(layer.kv, layer.counts).compact() for layer in layers]

    def _budgets(self, layer: Layer) -> list[int]:
        preference = self._scorer.preference(layer)
        if preference is None:
            return self.plan[: layer.index + 1]
        if not 0 <= preference < math.inf:
            self.checks.verify(self.checks.results().tolist())
            raise KvsiftError(f"Layer {layer.index} has a preference of {preference}.")
        self._preferences.append(preference)
        self._caps.append(max(0, layer.keys.shape[1] - self._least))
        spare = sum(self.plan) - self._least * len(self.plan)
        shares = proportional_shares(spare, self._preferences, self._caps)
        if len(shares) == len(self.plan):
            return [self._least + count for count in round_keeping_total(shares)]
        # Shares only fall as layers join, so rounding up never drops what the last layer allows.
        return [self._least + math.ceil(share) for share in shares]


class UnequalHeads(Selection):
    """Tokens compete across heads. Ties go to the earlier layer, head and token."""

    def __init__(
        self,
        scorer: Scorer,
        specs: list[LayerSpec],
        budget: int,
        seen: int,
        new: int,
        pinned: tuple[range, ...],
    ) -> None:
        super().__init__(scorer, specs, budget, seen, new, pinned)
        sharing = traits(scorer).sharing
        assert sharing is not None
        self._sharing = sharing
        self._contests: list[Survivors] = []  # One for each layer, or one for all.

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor, counts: tuple[int, ...]) -> None:
        if not self._sharing.across_layers:
            if self._scorer.preference(layer) is not None:
                raise KvsiftError(
                    "ada needs each layer's budget in advance, and this scorer's layers share "
                    "theirs as they go. Use global in place of ada."
                )
            self._begin_contest(slice(layer.index, layer.index + 1), layer.keys)
        elif not self._contests:
            self._begin_contest(slice(None), layer.keys)
        survivors = self._contests[-1]
        plain = ranks_of(scores, survivors.offered)
        ranks = in_tiers(plain, tiers)
        # Each head is sure of its floor, and of one token even if none is in reach.
        sure = self._least + int(self._sharing.floor * (layer.budget - self._least))
        stays = among_best(ranks, sure) & (tiers != DROP)
        stays |= ranks == ranks.amax(dim=1, keepdim=True)
        ranks = in_tiers(plain, tiers.masked_fill(stays, KEEP))
        if ranks.shape[1] > self.longest:
            ranks = ranks.where(among_best(ranks, self.longest), LOWEST_RANK)
        survivors.offer(self._kv_of(layer), ranks)

    def counts(self) -> list[Tensor]:
        return [survivors.counts() for survivors in self._contests]

    def kept(self, counts: list[list[int]]) -> list[PackedKV]:
        return [layer for own in counts for layer in self._contests.pop(0).layers(own)]

    def _begin_contest(self, layers: slice, keys: Tensor) -> None:
        specs = self._specs[layers]
        planned = sum(spec.heads * own for spec, own in zip(specs, self.plan[layers], strict=True))
        slots = min(planned, sum(spec.heads * spec.reachable(self._seen) for spec in specs))
        dims = max(spec.key_dim for spec in specs), max(spec.value_dim for spec in specs)
        self._contests.append(Survivors(slots, *dims, like=keys))
