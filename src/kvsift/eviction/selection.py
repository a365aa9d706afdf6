"""Cutting one sequence to its budget, layer by layer, as the prompt passes through the model."""

import math
import sys
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.eviction.ranking import among_best, best_first
from kvsift.eviction.scorer import BudgetSharing, Layer, Scorer, checked_scores
from kvsift.eviction.shares import proportional_shares, round_keeping_total

Shrinking = dict[int, Tensor]
"""By layer, [heads, kept] rising indices. A head that keeps fewer begins with -1."""

SURPLUS_BEFORE_CUTTING = 1.5  # Each cut copies every layer so far.


class Cut(ABC):
    longest = sys.maxsize
    """The most that one head may keep."""

    def __init__(self, scorer: Scorer, plan: list[int], least: int, seen: int, window: int) -> None:
        self.plan = [max(least, count) for count in plan]
        self._scorer, self._least, self._seen, self._window = scorer, least, seen, window

    @staticmethod
    def of(scorer: Scorer, budget: int, least: int, seen: int, new: int, layers: int) -> "Cut":
        """`new` counts the tokens of a later turn, and is 0 for a first one."""
        rivalry, plan = scorer._rivalry, [budget] * layers
        if rivalry is None or not rivalry.across_layers:
            plan = scorer.allocate(budget, seen, layers)
        if len(plan) != layers:
            raise KvsiftError(f"allocate() gave {len(plan)} budgets for {layers} layers.")
        window = max(scorer.window, min(scorer._later_window, new, (budget - scorer.sinks) // 2))
        least = max(least, window + scorer.sinks)
        return (EqualCut if rivalry is None else UnequalCut)(scorer, plan, least, seen, window)

    def protected(self, positions: Tensor) -> Tensor:
        """[heads, tokens] positions -> the mask of the window and the sinks."""
        ends = (positions >= self._seen - self._window) | (positions < self._scorer.sinks)
        return ends & (positions >= 0)

    def add(self, layer: Layer) -> Shrinking:
        """Rank the next layer. Returns the layers that must shrink."""
        # A token that is neither has slid out of this layer's attention, and goes first.
        tiers = 2 * self.protected(layer.positions) + layer.candidates
        return self._add(layer, checked_scores(self._scorer, layer), tiers)

    @abstractmethod
    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor) -> Shrinking: ...


class EqualCut(Cut):
    """The heads of a layer keep as many as each other."""

    def __init__(self, scorer: Scorer, plan: list[int], least: int, seen: int, window: int) -> None:
        super().__init__(scorer, plan, least, seen, window)
        self._orders: list[Tensor] = []  # per layer, [heads, held]: slots, best first
        self._preferences: list[float] = []
        self._caps: list[int] = []

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor) -> Shrinking:
        self._orders.append(best_first(scores, tiers))
        counts = (min(count, self.longest) for count in self._counts(layer))
        return {
            index: self._shrink(index, count)
            for index, count in enumerate(counts)
            if count < self._orders[index].shape[-1]
        }

    def _counts(self, layer: Layer) -> list[int]:
        preference = self._scorer.preference(layer)
        if preference is None:
            return self.plan[: layer.index + 1]
        if not 0 <= preference < math.inf:
            raise KvsiftError(f"Layer {layer.index} has a preference of {preference}.")
        self._preferences.append(preference)
        self._caps.append(max(0, layer.keys.shape[1] - self._least))
        spare = sum(self.plan) - self._least * len(self.plan)
        shares = proportional_shares(spare, self._preferences, self._caps)
        if len(shares) == len(self.plan):
            return [self._least + count for count in round_keeping_total(shares)]
        # Shares only fall as layers join, so rounding up never drops what the last cut wants.
        return [self._least + math.ceil(share) for share in shares]

    def _shrink(self, index: int, count: int) -> Tensor:
        kept, ranks = self._orders[index][:, :count].sort()
        self._orders[index] = ranks.argsort()
        return kept


class UnequalCut(Cut):
    """Tokens compete across heads. Ties go to the earlier layer, head and token."""

    def __init__(self, scorer: Scorer, plan: list[int], least: int, seen: int, window: int) -> None:
        super().__init__(scorer, plan, least, seen, window)
        assert scorer._rivalry is not None
        self._rivalry: BudgetSharing = scorer._rivalry
        self._worths: dict[int, Tensor] = {}  # per layer that may yet shrink, [heads, held]
        self._held = 0

    def _add(self, layer: Layer, scores: Tensor, tiers: Tensor) -> Shrinking:
        heads, worth = len(scores), self._worth(layer, scores, tiers)
        if not self._rivalry.across_layers:
            if self._scorer.preference(layer) is not None:
                raise KvsiftError(
                    "ada needs each layer's budget in advance, and this scorer's layers share "
                    "theirs as they go. Use global in place of ada."
                )
            self._worths = {layer.index: worth}
            return self._keep_best(heads * layer.budget)
        if any(len(earlier) != heads for earlier in self._worths.values()):
            raise KvsiftError("Layers with different numbers of KV heads cannot share one budget.")
        self._worths[layer.index] = worth
        total = heads * sum(self.plan)
        self._held += int((worth > -torch.inf).sum())
        # The best of the layers so far include all of theirs that are among the best of all.
        if len(self._worths) < len(self.plan) and self._held <= SURPLUS_BEFORE_CUTTING * total:
            return {}
        self._held = min(self._held, total)
        return self._keep_best(total)

    def _worth(self, layer: Layer, scores: Tensor, tiers: Tensor) -> Tensor:
        """Scores are finite, which leaves the infinities for what must stay and what must go."""
        sure = self._least + int(self._rivalry.floor * (layer.budget - self._least))
        stays = tiers > 1
        if (stays.sum(dim=1) != sure).any():  # Or the window and sinks are all, and need no sort.
            ranks = best_first(scores, tiers).argsort()
            stays = ((ranks < sure) & (tiers > 0)) | (ranks == 0)
        worth = scores.masked_fill(tiers == 0, -torch.inf).masked_fill(stays, torch.inf).cpu()
        if worth.shape[1] > self.longest:
            worth[~torch.stack([among_best(head, self.longest) for head in worth])] = -torch.inf
        return worth

    def _keep_best(self, total: int) -> Shrinking:
        flat = torch.cat([worth.flatten() for worth in self._worths.values()])
        stays = among_best(flat, total) & (flat > -torch.inf)
        masks = stays.split([worth.numel() for worth in self._worths.values()])
        shrinking = {}
        for (index, worth), flat_mask in zip(list(self._worths.items()), masks, strict=True):
            mask = flat_mask.view_as(worth)
            rising = torch.arange(mask.shape[1]).where(mask, -1).sort().values
            kept = shrinking[index] = rising[:, -int(mask.sum(dim=1).max()) :]
            self._worths[index] = worth.gather(1, kept.clamp(min=0)).where(kept >= 0, -torch.inf)
        return shrinking
