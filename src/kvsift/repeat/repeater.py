"""Rewriting one turn by one method."""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorers import H2O, Trail
from kvsift.gate.recipe import share_of
from kvsift.models.generating import continuation, stop_tokens
from kvsift.models.running import input_device
from kvsift.models.support import Context
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.layout import Layout, Planner
from kvsift.repeat.lingua import Compressor
from kvsift.repeat.methods import (
    Echo,
    Full,
    FullH2O,
    FullIfItFits,
    FullTrail,
    Lingua,
    LinguaOfFull,
    Method,
    PartRep,
    Summary,
)
from kvsift.repeat.selection import Selection
from kvsift.repeat.selectors import Scores, Selector
from kvsift.text.prompts import Prompts

_ASK_FOR_SUMMARY = "Do not answer yet. Summarise the key facts of the text above in a few words."


@dataclass(frozen=True)
class Rewritten:
    parts: tuple[str, ...]
    """What stands in place of the turn's text."""
    prompt: Prompt
    repeated_tokens: int
    positions: Sequence[int] = ()
    """Of the tokens that PartRep repeats."""


class Repeater:
    def __init__(self, method: Method, model: Any, prompts: Prompts, mode: Mode = PLAIN) -> None:
        tokenizer = prompts.tokenizer
        self.planner = Planner(method, prompts, Context.of(model.config).under(mode))
        self._method, self.model, self._tokenizer = method, model, tokenizer
        self._mode = mode
        self.selector = Selector(method, model, tokenizer) if isinstance(method, PartRep) else None
        if isinstance(method, Lingua):
            self.compress = Compressor(method.compressor, input_device(model))

    def within(self, tokens: int) -> "Repeater":
        """For prompts that may take only so much of the model's context."""
        own = copy.copy(self)
        own.planner = copy.copy(self.planner)
        own.planner.context = dataclasses.replace(self.planner.context, length=tokens)
        return own

    def score_opening(self, prefill_start: PrefillStart, ids: list[int]) -> Scores | None:
        """For a document that is read before its question, and so before its repetition."""
        return (
            self.selector.scores(prefill_start, ids, 0, None, last=True) if self.selector else None
        )

    def rewrite(
        self, layout: Layout, prefill_start: PrefillStart, earlier: Scores | None = None
    ) -> Rewritten:
        method, planner, turn = self._method, self.planner, layout.turn
        if isinstance(method, LinguaOfFull):
            words = planner.prompts.words_of(turn.text)
            if not (short := self.compress(words + BLANK_LINE + words, method.tau)):
                raise KvsiftError("LLMLingua left nothing of this prompt. Raise tau.")
            return Rewritten((short,), Prompt(turn.encode(short)), 0)
        if isinstance(method, PartRep):
            selection = planner.selection(layout, method.window)
            picked = self._picked(method, selection, layout, prefill_start, earlier)
            repeated, positions = selection.text(picked), selection.positions(picked)
        else:
            repeated, positions = self._repeated(layout), []
        parts = planner.connector.joining(turn.text, repeated)
        ids = turn.encode(parts) if repeated else layout.plain
        policy = None
        if isinstance(method, FullH2O):
            budget = len(layout.plain) + share_of(len(layout.span), method.tau)
            policy = Policy.of("h2o", max(H2O.window, budget))
        if isinstance(method, FullTrail) and repeated:
            budget = min(len(layout.plain), share_of(len(ids), method.keep))
            policy = Policy.of("trail", max(Trail.window, budget), self._mode)
        forget = layout.span if isinstance(method, Echo) else range(0)
        return Rewritten(parts, Prompt(ids, policy, forget), planner.tokens_in(repeated), positions)

    def _repeated(self, layout: Layout) -> str:
        method, words = self._method, self.planner.prompts.words_of(layout.turn.text)
        if isinstance(method, Lingua):
            return self.compress(words, method.tau)
        if isinstance(method, Summary):
            return self._summary(layout, share_of(len(layout.span), method.tau))
        if isinstance(method, FullIfItFits) and not layout.span:
            return ""
        return words if isinstance(method, Full) else ""

    def _picked(
        self,
        method: PartRep,
        selection: Selection,
        layout: Layout,
        prefill_start: PrefillStart,
        earlier: Scores | None,
    ) -> Sequence[int]:
        planner = self.planner
        if not (selection.tokens and self.selector):
            return []
        scores = self.selector.scores(prefill_start, layout.head, layout.start, earlier)
        picked = selection.best(scores.values.tolist(), method.tau)
        cap, limit = planner.cap(method, selection), planner.context.length

        def within_cap(text: str) -> bool:
            return cap is None or planner.tokens_in(text) <= cap

        def within_context(text: str) -> bool:
            if limit is None or len(layout.plain) + planner.longest_addition(text) <= limit:
                return True
            parts = planner.connector.joining(layout.turn.text, text)
            return len(layout.turn.encode(parts)) <= limit

        if within_context(selection.text(capped := selection.most_that(picked, within_cap))):
            return capped
        # It was expected to fit, and the prompt has been read by now.
        warnings.warn("The repetition was shortened to fit the model's context.", stacklevel=2)
        return selection.most_that(picked, lambda text: within_cap(text) and within_context(text))

    def _summary(self, layout: Layout, tokens: int) -> str:
        request = layout.turn.encode((layout.turn.text, BLANK_LINE, _ASK_FOR_SUMMARY))
        self.planner.context.require_fits(len(request) + tokens - 1)
        stops = stop_tokens(self.model, self._tokenizer)
        summary = continuation(self.model, request, stops, max_new_tokens=tokens, num_beams=1)
        text = self._tokenizer.decode(summary, skip_special_tokens=True)
        return text.rstrip("\ufffd").strip()
