"""Formats the results of `kvsift tune`, as text or as JSON."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from kvsift.cli.terminal import aligned
from kvsift.io.sizes import size
from kvsift.report.advice import Advice, BudgetResult, Changed, fewest_examples

_SHOWN_CHANGES, _WORDS_BEFORE, _WORDS_AFTER = 5, 8, 20


@dataclass(frozen=True, kw_only=True)
class Findings:
    rungs: list[BudgetResult]
    rate: float
    flags: list[str]
    """The options that the budgets were tried with, as a user would type them."""
    unused_examples: float
    """How many examples a larger `--samples` would add."""
    context_is_full: bool
    """Whether the model's context leaves no room for longer answers."""

    @cached_property
    def _advice(self) -> Advice:
        return Advice.of(self.rungs, self.rate)

    @property
    def _advised_flags(self) -> str | None:
        safe = self._advice.safe
        return " ".join([f"--budget {safe.budget}", *self.flags]) if safe else None

    def as_json(self) -> str:
        def described(rung: BudgetResult) -> dict[str, Any]:
            changed = [change._asdict() for change in rung.changed]
            return vars(rung) | {"rate": rung.rate, "interval": rung.interval, "changed": changed}

        safe, unsure = self._advice
        return json.dumps(
            {
                "budget": safe and safe.budget,
                "flags": self._advised_flags,
                "unsure": unsure
                and {"budget": unsure.budget, "more_examples": self._examples_lacking(unsure)},
                "budgets": list(map(described, self.rungs)),
            }
        )

    def as_text(self) -> str:
        shown = self._advice.safe or self._advice.unsure or self.rungs[-1]
        notes = [*self._verdict(), *self._too_few(), *self._unfinished(shown)]
        return "\n\n".join(filter(None, [self._table(), "\n".join(notes), _changes(shown)]))

    def _table(self) -> str:
        def cells(rung: BudgetResult) -> dict[str, str]:
            next_token = rung.same_next_token
            return {
                "Budget": rung.budget,
                "Same answer": f"{rung.rate:.0%}",
                "80% interval": _interval(rung),
                "Cut short": str(rung.cut_short),
                "Same next token": "" if next_token is None else f"{next_token:.1%}",
                "Cache": size(rung.cache_bytes),
                "Held at first": size(rung.held_bytes),
            }

        rows = list(map(cells, self.rungs))
        full = {"Budget": "full", "Cache": size(self.rungs[0].full_bytes)}
        header = list(rows[0])
        return aligned([header, *([row.get(name, "") for name in header] for row in [*rows, full])])

    def _verdict(self) -> list[str]:
        if (safe := self._advice.safe) is None:
            return [
                f"No budget tried is shown to keep {self.rate:.0%} of the answers.",
                "Give no budget, policy, --chunk or --hold: then nothing is evicted.",
            ]
        return [
            f"A budget of {safe.budget} gave the full cache's answer {safe.rate:.0%} of "
            f"{safe.examples} times ({_interval(safe)}), so at least {self.rate:.0%} is 90% sure.",
            f"It saves {size(safe.full_bytes - safe.cache_bytes)} of each prompt's "
            f"{size(safe.full_bytes)}.",
            f"Use: {self._advised_flags}",
        ]

    def _too_few(self) -> list[str]:
        needed, examples = fewest_examples(self.rate), max(rung.examples for rung in self.rungs)
        if unsure := self._advice.unsure:
            more = self._examples_lacking(unsure)
            cause = (
                f"This sample cannot tell whether {unsure.budget} keeps {self.rate:.0%}. About "
                f"{_counted(more, 'more example')} would, if it does as well on them."
            )
        elif (more := needed - examples) > 0:
            cause = f"Showing {self.rate:.0%} takes at least {needed} examples, not {examples}."
        else:
            return []
        if self.unused_examples >= more:
            return [f"{cause} Raise --samples, and the run goes on."]
        return [
            f"{cause} More questions are needed: add them at the end of your file, or give some "
            f"with --questions, and let --samples be at least {examples + more:,}."
        ]

    def _unfinished(self, rung: BudgetResult) -> list[str]:
        notes = []
        if rung.cut_short:
            remedy = (
                "The model's context has no room for longer answers, so tune on a shorter text."
                if self.context_is_full
                else "Raise --max-new-tokens, with another --output, or try --no-thinking."
            )
            notes.append(
                f"At {rung.budget}, an answer was cut short on {rung.cut_short} of "
                f"{_counted(rung.examples, 'example')}, and that counts as not the same. {remedy}"
            )
        return notes + [
            f"At {other.budget}, {_counted(other.failed, 'example')} failed, and that counts as "
            "not the same. The report has the cause."
            for other in self.rungs
            if other.failed
        ]

    def _examples_lacking(self, rung: BudgetResult) -> int:
        return max(1, (rung.examples_to_show(self.rate) or 0) - rung.examples)


def _changes(rung: BudgetResult) -> str:
    if not rung.changed:
        return ""
    lines = [f"{_counted(len(rung.changed), 'answer')} changed at {rung.budget}:"]
    for change in rung.changed[:_SHOWN_CHANGES]:
        question, (full, cut) = " ".join(change.question.split()), _excerpts(change)
        lines += [f"  {question[-200:]}", f"    full: {full}", f"    {rung.budget:>4}: {cut}"]
    return "\n".join(lines)


def _excerpts(change: Changed) -> list[str]:
    """Returns both answers from just before their first difference, since they may be long."""
    full, cut = change.full.split(), change.found.split()
    alike = takewhile(lambda pair: pair[0] == pair[1], zip(full, cut, strict=False))
    start = max(0, len(list(alike)) - _WORDS_BEFORE)
    stop = start + _WORDS_BEFORE + _WORDS_AFTER
    return [
        " ".join(["..."] * (start > 0) + words[start:stop] + ["..."] * (stop < len(words)))
        or "(blank)"
        for words in (full, cut)
    ]


def _interval(rung: BudgetResult) -> str:
    return " to ".join(f"{end:.0%}" for end in rung.interval)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
