"""The pipeline that a reader, its documents and its chats share: prompts in, answers out."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvsift.engine.checking import drafting_policy, require_checkable, require_one_full_cache
from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions
from kvsift.engine.full_cache import (
    CacheTooLargeError,
    check_full_cache,
    drafting_in_place_of_full,
    fits_with_store,
)
from kvsift.engine.model import Model
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams, require_check
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import longest_parent
from kvsift.engine.verifier import Check
from kvsift.eviction.policy import Policy
from kvsift.io.texts import Markup
from kvsift.models.capture import Activations
from kvsift.reader.marking import AskOptions, Quotes
from kvsift.reader.plan import Plan
from kvsift.reader.storing import StoreSettings
from kvsift.repeat.layout import Layout
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores
from kvsift.store.segments import SEGMENT_TOKENS
from kvsift.text.output_stream import ChatStream, Delta, OutputStream, stop_texts
from kvsift.text.prompts import Prompts, Turn, question_messages


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str = ""
    """What a reasoning model wrote before `text`."""
    token_ids: tuple[int, ...] = field(repr=False)
    """The generated tokens, including any end-of-sequence token."""
    finish_reason: str
    """Either "stop", or "length" where `max_new_tokens` or the model's context ended it."""
    prompt_tokens: int
    """The prompt's length without this turn's repetition."""
    repeated_tokens: int
    """The repetition's length, with its windows and without its connector."""
    read_tokens: int
    """The prompt's length as it was prefilled, with the connector and the repetition."""
    recalled_tokens: int = 0
    """How many of those came from the store, and needed no prefill."""
    kept_tokens: int
    """How many of `read_tokens` each KV head kept, averaged over the layers."""
    cache_bytes: int
    """The size of the keys and values once the prompt is cut."""
    full_cache_bytes: int
    """The size that the keys and values would have with nothing evicted."""
    held_bytes: int = 0
    """The cache's size until the late cut. With no late cut, it equals `cache_bytes`."""
    state_bytes: int = 0
    """The size of recurrent and convolutional state. It is never cut, and not in `cache_bytes`."""
    ttft_s: float
    """The seconds from the start of the prefill to the first token."""
    tokens_per_s: float
    """The decode speed, without compile time. It is 0 if there was only one token."""
    compiled: bool
    warmup_s: float
    """The seconds spent compiling during this answer."""
    check: Check | None = None
    """How the answer compares with the full cache's, if it was checked."""

    def __str__(self) -> str:
        return self.text


OnText = Callable[[str], object] | None


@dataclass
class TurnBuilder:
    """The `PromptSource` of one turn. It chooses the repetition while the turn is prefilled."""

    repeater: Repeater
    layout: Layout
    earlier: Scores | None = None
    """The selector's scores for a document that is already cached."""
    question: int | None = None
    """The question's length in tokens, if it is known apart from the text."""
    rewritten: Rewritten | None = None
    quotes: Quotes = field(default_factory=Quotes)

    @property
    def preview(self) -> Prompt | None:
        return self.repeater.preview(self.layout, self.earlier)

    def resolve(self, activations: Activations | None) -> Prompt:
        self.rewritten = self.repeater.rewrite(self.layout, activations, self.earlier)
        prompt = self.rewritten.prompt
        marks = self.quotes.found_in(prompt.ids, self.repeater.prompts)
        return dataclasses.replace(prompt, question=self.question, marks=marks)

    @property
    def repeated_tokens(self) -> int:
        return self.rewritten.repeated_tokens if self.rewritten else 0


class Answered(NamedTuple):
    answers: list[Answer]
    sequences: list[Any]
    were_drafts: bool = False
    """Whether the sequences were cut to draft for `exact`, whatever the pipeline's policy."""


class Pipeline:
    def __init__(
        self,
        model: Model,
        plan: Plan,
        options: DecodeOptions = DEFAULT_DECODING,
        storing: StoreSettings | None = None,
    ) -> None:
        self.model, self.prompts, self.plan = model, model.prompts, plan
        self.storing = storing or StoreSettings.of()
        self.engine = model.engine(plan.policy, plan.evicts, options)
        if self.storing.check:
            require_checkable(plan.policy, engine=self.engine)
        self.repeater = Repeater(plan.method, model, plan.policy.mode)

    def turn(
        self, turn: Turn, earlier: Scores | None = None, question: str | None = None
    ) -> TurnBuilder:
        length = None if question is None else self.prompts.question_tokens(question)
        return TurnBuilder(self.repeater, self.repeater.planner.lay_out(turn), earlier, length)

    def questions(
        self,
        pairs: Iterable[tuple[str, str]],
        prompts: Prompts,
        earlier: Scores | None = None,
        system: str | None = None,
    ) -> list[TurnBuilder]:
        return [
            self.turn(prompts.turn(question_messages(text, question, system)), earlier, question)
            for text, question in pairs
        ]

    def ask(
        self, text: str, question: str, system: str | None, options: AskOptions, on_text: OnText
    ) -> Answer:
        turns = self.questions([(text, question)], self.prompts, system=system)
        return self.answer(turns, [], options, on_text).answers[0]

    def answer(
        self,
        turns: list[TurnBuilder],
        parents: list[Any],
        options: AskOptions,
        on_text: OnText = None,
        recalls: bool | None = None,
        salt: str | None = None,
    ) -> Answered:
        """Answers the turns as one batch. They may reuse `parents`, which are left unchanged.

        `recalls` says whether they use the store, which a check always does. By default they use
        it if the user asked for one, or if they begin alike.
        """
        sampling: Any = dict(options)
        quotes = Quotes.of(sampling.pop("keep", ()), sampling.pop("focus", None))
        stops = stop_texts(sampling.pop("stop", ()))
        on_reasoning = sampling.pop("on_reasoning", None)
        require_check(check := sampling.pop("check", self.storing.check))
        params, engine = SamplingParams.of(sampling), self.engine
        if check:
            require_checkable(engine.policy, params.num_beams, engine)
        if not turns:
            return Answered([], [])
        for turn in turns:
            turn.quotes = quotes
        lengths = [len(turn.layout.plain) for turn in turns]
        new_tokens = engine.context.fitting_new_tokens(max(lengths), params.max_new_tokens)
        engine.context.require_one_rotation(lengths, new_tokens - 1)  # Fail before the prefill.
        layouts = [turn.layout for turn in turns]
        drafting = self.check_memory(
            layouts, parents, new_tokens if params.num_beams == 1 else None
        )
        if drafting is not None:
            check, parents = "exact", []
        streams = [self._stream(turn.layout, stops, on_text, on_reasoning) for turn in turns]
        requests = [
            Request(turn, params, self.model.stop_tokens, stream, parents=parents)
            for turn, stream in zip(turns, streams, strict=True)
        ]
        if recalls is None:
            recalls = self.storing.is_asked_for or _share_a_segment(layouts)
        for turn, request, length in zip(turns, requests, self._lengths(layouts), strict=True):
            request.store, request.salt = self.storing.store if recalls or check else None, salt
            request.check, request.has_cut_parents = check, self.plan.evicts
            if check and self.plan.evicts:
                require_one_full_cache(engine.context, length, new_tokens)
            if check == "exact":
                request.policy = drafting or drafting_policy(engine, engine.policy, length)
                if self.plan.evicts:  # A cut document is not used, and so nor are its scores.
                    turn.earlier = None
        with self.model.in_use():
            started, before = time.perf_counter(), dataclasses.replace(engine.warmup)
            logits = (scheduler := Scheduler(engine)).prefill(requests)
            logits[0, 0].item()  # This waits for the device, so that the clock is right.
            first_token = time.perf_counter()
            scheduler.begin(requests, logits)
            scheduler.run()

        warmup_s = engine.warmup.seconds - before.seconds
        steps = max(len(r.tokens) for r in requests) - 1 - (engine.warmup.steps - before.steps)
        tokens_per_s = max(0, steps) / (time.perf_counter() - first_token - warmup_s)
        copies = 1 if engine.capabilities.cuts else params.num_beams  # Beams share blocks.
        answers = [
            Answer(
                text=stream.text,
                reasoning=stream.reasoning,
                token_ids=tuple(request.tokens),
                finish_reason=request.finish_reason or "length",
                prompt_tokens=len(turn.layout.plain),
                repeated_tokens=turn.repeated_tokens,
                read_tokens=request.usage.tokens,
                recalled_tokens=request.recalled_tokens,
                kept_tokens=request.usage.kept_tokens,
                cache_bytes=copies * request.usage.cache_bytes,
                full_cache_bytes=params.num_beams * request.usage.full_cache_bytes,
                held_bytes=copies * request.usage.held_bytes,
                state_bytes=params.num_beams * request.usage.state_bytes,
                ttft_s=first_token - started,
                tokens_per_s=tokens_per_s,
                compiled=engine.compiled,
                warmup_s=warmup_s,
                check=request.check_result,
            )
            for turn, request, stream in zip(turns, requests, streams, strict=True)
        ]
        return Answered(answers, [request.sequence for request in requests], drafting is not None)

    def check_memory(
        self, layouts: list[Layout], parents: Sequence[Any] = (), new_tokens: int | None = 1
    ) -> Policy | None:
        """Returns None if the prompts' caches fit in memory, or if a budget will see to that."""
        if self.repeater.method.evicts:
            return None
        cached = sum(longest_parent(parents, layout.plain)[1] for layout in layouts)
        return self.drafting_unless_it_fits(self._lengths(layouts), cached, new_tokens)

    def drafting_unless_it_fits(
        self, lengths: list[int], cached: int, new_tokens: int | None
    ) -> Policy | None:
        """Returns the policy that drafts for `exact`, if full caches would not fit in memory.

        It raises if that is no way out, or if `new_tokens` is None.
        """
        engine, store = self.engine, self.storing.store
        try:
            check_full_cache(engine, lengths, cached)
        except CacheTooLargeError:
            # A selector reads the activations of a prompt that is held whole.
            if new_tokens is not None and self.repeater.selector is None:
                policy = drafting_in_place_of_full(engine, store, lengths, new_tokens)
                if policy is not None and fits_with_store(engine, policy, lengths):
                    return policy
            raise
        return None

    def _lengths(self, layouts: list[Layout]) -> list[int]:
        doubles = self.repeater.method.doubles  # Only a full repetition adds enough to matter.
        return [len(layout.plain) + doubles * len(layout.span) for layout in layouts]

    def _stream(
        self, layout: Layout, stops: list[str], on_text: OnText, on_reasoning: OnText
    ) -> OutputStream:
        def on_delta(delta: Delta) -> None:
            for piece, listener in (delta.text, on_text), (delta.reasoning, on_reasoning):
                if piece and listener is not None:
                    listener(piece)

        if isinstance(layout.turn.text, Markup):  # The answer continues a prompt with no template.
            return OutputStream(self.prompts.tokenizer, stops, on_delta, layout.plain)
        return ChatStream(self.prompts, stops, on_delta)


def _share_a_segment(layouts: list[Layout]) -> bool:
    starts = [tuple(layout.plain[:SEGMENT_TOKENS]) for layout in layouts]
    return len(set(starts)) < len(starts)


class PrefilledText(NamedTuple):
    pipeline: Pipeline
    text: str
    sequence: Any
    """None if the text is not held in memory, and each question recalls it from the store."""
    scores: Scores | None
    prompts: Prompts
    """The chat template, with its date fixed at the time of the prefill."""
    require_same_model: Callable[[str], None]
    """Raises if the model has changed since the text was prefilled."""
    salt: str | None = None

    @property
    def parents(self) -> list[Any]:
        return [] if self.sequence is None else [self.sequence]

    def answer(
        self, turns: list[TurnBuilder], options: AskOptions, on_text: OnText = None
    ) -> Answered:
        """Answers questions about the text, from its cache in memory or else from the store."""
        recalls = self.sequence is None
        return self.pipeline.answer(turns, self.parents, options, on_text, recalls, self.salt)
