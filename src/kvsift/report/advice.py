"""The smallest budget that keeps the full cache's answers, from a run's records.

Budgets are tested from the largest down, and the first that falls short ends the search. So the
chance of advising one whose true rate is too low is at most `RISK`, however many were tried.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple

from scipy import special

from kvsift.evaluate.folder import Record
from kvsift.evaluate.metrics import same_words
from kvsift.report.summary import answered

RISK = 0.1
_MOST_EXAMPLES = 100_000


class Changed(NamedTuple):
    question: str
    full: str
    found: str


@dataclass(frozen=True, kw_only=True)
class Rung:
    budget: str
    examples: int
    changed: list[Changed]
    cache_bytes: int
    held_bytes: int
    full_bytes: int

    @classmethod
    def of(cls, records: Sequence[Record], label: str, budget: str) -> "Rung | None":
        """None where it has no answer, or evicted nothing."""
        pairs = answered([record for record, _ in answered(records, "full")], label)
        full = [record["outcomes"]["full"] for record, _ in pairs]
        if all(
            own["kept_tokens"] == f["kept_tokens"] for (_, own), f in zip(pairs, full, strict=True)
        ):
            return None
        return cls(
            budget=budget,
            examples=len(pairs),
            changed=[
                Changed(record["question"], _said(whole), _said(own))
                for (record, own), whole in zip(pairs, full, strict=True)
                if not same_words(_said(whole), _said(own))
            ],
            cache_bytes=round(fmean(own["cache_bytes"] for _, own in pairs)),
            held_bytes=round(fmean(own["held_bytes"] for _, own in pairs)),
            full_bytes=round(fmean(own["cache_bytes"] for own in full)),
        )

    @property
    def rate(self) -> float:
        return 1 - len(self.changed) / self.examples

    @property
    def interval(self) -> tuple[float, float]:
        """Clopper and Pearson's. The true rate lies past each end with a chance of `RISK`."""
        misses = len(self.changed)
        return _at_least(self.examples - misses, self.examples), 1 - _at_least(
            misses, self.examples
        )

    def examples_to_show(self, rate: float) -> int | None:
        """How many in all would show `rate`, if its own held up."""
        count = self.examples
        while self.rate > rate and count < _MOST_EXAMPLES:
            if _at_least(self.rate * count, count) >= rate:
                return count
            count += 1 + count // 50
        return None


class Advice(NamedTuple):
    safe: Rung | None
    unsure: Rung | None
    """The smallest budget below that which is above the rate so far, on too few examples."""

    @classmethod
    def of(cls, rungs: Sequence[Rung], rate: float) -> "Advice":
        ladder = sorted(rungs, key=lambda own: -own.cache_bytes)
        safe = list(takewhile(lambda own: own.interval[0] >= rate, ladder))
        unsure = list(takewhile(lambda own: own.examples_to_show(rate), ladder[len(safe) :]))
        return cls(safe[-1] if safe else None, unsure[-1] if unsure else None)


def _at_least(hits: float, count: int) -> float:
    return float(special.betaincinv(hits, count - hits + 1, RISK)) if hits else 0.0


def _said(outcome: dict[str, str]) -> str:
    """A model that is still thinking has no answer, and two blanks are no agreement."""
    return outcome["output"] or outcome.get("reasoning", "")
