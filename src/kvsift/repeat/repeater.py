"""Rewrites the user's turn by one repetition method, on one model."""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from kvsift.engine.engine import DecodeOptions
from kvsift.engine.model import Model
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.names import parse_policy
from kvsift.eviction.options import PLAIN, Mode
from kvsift.eviction.policy import Policy
from kvsift.models.capture import Activations
from kvsift.repeat.layout import Layout, Planner
from kvsift.repeat.lingua import Compressor
from kvsift.repeat.methods import Lingua, Method, PartRep
from kvsift.repeat.selectors import Scores, Selector


@dataclass(frozen=True)
class Rewritten:
    parts: tuple[str, ...]
    """The texts that replace the turn's."""
    prompt: Prompt
    repeated_tokens: int
    positions: Sequence[int] = ()
    """The positions of the tokens that PartRep repeats."""


class Repeater:
    def __init__(self, method: Method, model: Model, mode: Mode = PLAIN) -> None:
        self.method, self.model, self.prompts, self._mode = method, model, model.prompts, mode
        self.planner = Planner(method, model.prompts, model.context.under(mode))
        self.selector = Selector(method.partrep, model) if method.partrep else None
        self.cut_scorer = parse_policy(method.cut_policy or "full")
        """The scorer of the method's own cut, if it has one."""
        if isinstance(method, Lingua):
            self.compressor = Compressor(method.compressor, model.device)

    def within(self, tokens: int) -> "Repeater":
        """Returns a copy that treats the model's context as `tokens` long."""
        limited = copy.copy(self)
        limited.planner = copy.copy(self.planner)
        limited.planner.context = dataclasses.replace(self.planner.context, length=tokens)
        return limited

    def preview(self, layout: Layout, earlier: Scores | None = None) -> Prompt | None:
        """Returns the partial prompt whose activations `rewrite` needs, if it needs any.

        `earlier` has the scores of a document that is already cached.
        """
        if self.selector is None or not layout.span:
            return None
        return self.selector.preview(layout.head, layout.start, earlier)

    def rewrite(
        self, layout: Layout, activations: Activations | None, earlier: Scores | None = None
    ) -> Rewritten:
        method, planner, turn = self.method, self.planner, layout.turn
        positions: list[int] = []
        if method.partrep and self.selector and layout.span:
            scores = self.selector.scores(layout.head, activations, earlier, layout.start)
            repeated, positions = self._picked(method.partrep, layout, scores)
        else:
            repeated = method.text(self, layout)
        if repeated and not method.appends:
            return Rewritten((repeated,), Prompt(turn.encode(repeated)), 0)
        parts = planner.connector.joining(turn.text, repeated)
        ids, policy = turn.encode(parts) if repeated else layout.plain, None
        if self.cut_scorer and (budget := method.cut_budget(layout, len(ids))) is not None:
            policy = Policy.of(self.cut_scorer, max(self.cut_scorer.window, budget), self._mode)
        prompt = Prompt(ids, policy, method.forgotten(layout))
        return Rewritten(parts, prompt, planner.tokens_in(repeated), positions)

    def document(self, ids: list[int]) -> Prompt:
        """Returns a document's prompt, which captures what the selector will score it by."""
        capture = self.selector.capture if self.selector else None
        return dataclasses.replace(Prompt.document(ids), capture=capture)

    def document_scores(self, ids: list[int], activations: Activations | None) -> Scores | None:
        return self.selector.scores(ids, activations, None) if self.selector else None

    def generate(self, ids: list[int], tokens: int) -> str:
        """Returns the model's greedy continuation, from a full cache."""
        self.planner.context.require_fits(len(ids) + tokens - 1)
        params = SamplingParams(max_new_tokens=tokens)
        request = Request(Prompt(ids), params, self.model.stop_tokens)
        with self.model.in_use():
            # This engine lasts for one answer, and the user may have switched graphs off.
            Scheduler(self.model.engine(options=DecodeOptions(cuda_graphs=False))).run([request])
        text = self.prompts.tokenizer.decode(request.tokens, skip_special_tokens=True)
        return text.rstrip("\ufffd").strip()

    def _picked(self, method: PartRep, layout: Layout, scores: Scores) -> tuple[str, list[int]]:
        """Returns the text to repeat, and the positions of its tokens."""
        planner = self.planner
        picker = planner.picker(layout, method.window)
        best = picker.best(scores.values.tolist(), method.tau) if picker.tokens else []
        cap, limit = planner.cap(method, picker), planner.context.length

        def within_cap(text: str) -> bool:
            return cap is None or planner.tokens_in(text) <= cap

        def within_context(text: str) -> bool:
            if limit is None or len(layout.plain) + planner.max_added_tokens(text) <= limit:
                return True
            parts = planner.connector.joining(layout.turn.text, text)
            return len(layout.turn.encode(parts)) <= limit

        picked = picker.best_that_fit(best, within_cap)
        if not within_context(picker.text(picked)):
            # The estimate said that it would fit, and refusing would waste the prefill.
            warnings.warn("The repetition was shortened to fit the model's context.", stacklevel=2)
            picked = picker.best_that_fit(best, lambda t: within_cap(t) and within_context(t))
        return picker.text(picked), picker.positions(picked)
