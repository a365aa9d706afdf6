"""Finds the smallest budget that keeps the full cache's answers, from a run's records.

Budgets are tested from the largest down, and the first that falls short ends the search. So the
chance of advising one whose true rate is too low is at most `RISK`, however many were tried.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import Any, NamedTuple

from scipy import special

from kvsift.evaluate.folder import Record
from kvsift.evaluate.words import same_words
from kvsift.report.summary import answered

RISK = 0.1
_MAX_EXAMPLES = 100_000


class Changed(NamedTuple):
    question: str
    full: str
    found: str
    """The answer under the budget. `tune --json` uses this field's name as a key."""


@dataclass(frozen=True, kw_only=True)
class BudgetResult:
    """The results of one budget, on the examples that the full cache answered.

    Each example is the same, changed, cut short or failed. Only the first supports the budget.
    Leaving the last two out would flatter it, because long answers are the likeliest to change.
    """

    budget: str
    examples: int
    changed: list[Changed]
    cut_short: int = 0
    """The number of examples on which this budget's answer, or the full cache's, did not end."""
    failed: int = 0
    same_next_token: float | None = None
    """The mean share of steps in the full cache's answer at which both predict the same token."""
    cache_bytes: int
    held_bytes: int
    full_bytes: int

    @classmethod
    def of(cls, records: Sequence[Record], label: str, budget: str) -> "BudgetResult | None":
        """Returns None if the setting has no answer, or evicted nothing."""
        tried = [record for record, _ in answered(records, "full") if label in record["outcomes"]]
        pairs = [
            (record["question"], record["outcomes"]["full"], outcome)
            for record, outcome in answered(tried, label)
        ]
        if all(full["kept_tokens"] == outcome["kept_tokens"] for _, full, outcome in pairs):
            return None
        whole = [pair for pair in pairs if not (pair[1]["cut_short"] or pair[2]["cut_short"])]
        changed = [
            Changed(question, full["output"], outcome["output"])
            for question, full, outcome in whole
            if not _agree(full, outcome)
        ]
        shares = [
            outcome["same_next_token"] for *_, outcome in pairs if "same_next_token" in outcome
        ]
        return cls(
            budget=budget,
            examples=len(tried),
            changed=changed,
            cut_short=len(pairs) - len(whole),
            failed=len(tried) - len(pairs),
            same_next_token=fmean(shares) if len(shares) == len(pairs) else None,
            cache_bytes=round(fmean(outcome["cache_bytes"] for *_, outcome in pairs)),
            held_bytes=round(fmean(outcome["held_bytes"] for *_, outcome in pairs)),
            full_bytes=round(fmean(full["cache_bytes"] for _, full, _ in pairs)),
        )

    @property
    def same(self) -> int:
        return self.examples - len(self.changed) - self.cut_short - self.failed

    @property
    def rate(self) -> float:
        return self.same / self.examples

    @property
    def interval(self) -> tuple[float, float]:
        """The Clopper-Pearson interval of the rate. Each end is wrong with probability `RISK`."""
        others = self.examples - self.same
        return _lower_bound(self.same, self.examples), 1 - _lower_bound(others, self.examples)

    def examples_to_show(self, rate: float) -> int | None:
        """Returns how many examples in all would establish `rate`, if the observed rate held."""
        count = self.examples
        while self.rate > rate and count < _MAX_EXAMPLES:
            if _lower_bound(self.rate * count, count) >= rate:
                return count
            count += 1 + count // 50
        return None


class Advice(NamedTuple):
    safe: BudgetResult | None
    unsure: BudgetResult | None
    """The smallest budget below `safe` that beats the target rate, but on too few examples."""

    @classmethod
    def of(cls, rungs: Sequence[BudgetResult], rate: float) -> "Advice":
        ladder = sorted(rungs, key=lambda rung: -rung.cache_bytes)
        safe = list(takewhile(lambda rung: rung.interval[0] >= rate, ladder))
        unsure = list(takewhile(lambda rung: rung.examples_to_show(rate), ladder[len(safe) :]))
        return cls(safe[-1] if safe else None, unsure[-1] if unsure else None)


def fewest_examples(rate: float) -> int:
    """Returns how many examples it takes to show `rate` if every answer is the same."""
    return math.ceil(math.log(RISK) / math.log(rate))


def _lower_bound(hits: float, count: int) -> float:
    return float(special.betaincinv(hits, count - hits + 1, RISK)) if hits else 0.0


def _agree(full: dict[str, Any], cut: dict[str, Any]) -> bool:
    """Returns whether two answers have the same words, and tool calls that are exactly equal.

    Two blank answers do not agree.
    """
    has_same_words = bool(full["output"].strip()) and same_words(full["output"], cut["output"])
    return has_same_words and full.get("calls") == cut.get("calls")
