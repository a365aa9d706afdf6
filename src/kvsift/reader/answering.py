"""The pipeline that a reader, its documents and its chats share: prompts in, answers out."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions
from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.model import Model
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import longest_parent
from kvsift.io.texts import Markup
from kvsift.models.capture import Activations
from kvsift.reader.marking import AskOptions, Quotes
from kvsift.reader.plan import Plan
from kvsift.repeat.layout import Layout
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.selectors import Scores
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
    wide: list[Any]
    """With `keeps_wide`, a fork of each sequence from before its late cut, if it had one."""


class Pipeline:
    def __init__(self, model: Model, plan: Plan, options: DecodeOptions = DEFAULT_DECODING) -> None:
        self.model, self.prompts = model, model.prompts
        self.engine = model.engine(plan.policy, plan.evicts, options)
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
        keeps_wide: bool = False,
    ) -> Answered:
        """Answers the turns as one batch. They may reuse `parents`, which are left unchanged."""
        sampling: Any = dict(options)
        quotes = Quotes.of(sampling.pop("keep", ()), sampling.pop("focus", None))
        stops = stop_texts(sampling.pop("stop", ()))
        on_reasoning = sampling.pop("on_reasoning", None)
        params, engine = SamplingParams.of(sampling), self.engine
        if not turns:
            return Answered([], [], [])
        for turn in turns:
            turn.quotes = quotes
        lengths = [len(turn.layout.plain) for turn in turns]
        new_tokens = engine.context.fitting_new_tokens(max(lengths), params.max_new_tokens)
        engine.context.require_one_rotation(lengths, new_tokens - 1)  # Fail before the prefill.
        self.check_memory([turn.layout for turn in turns], parents)
        streams = [self._stream(turn.layout, stops, on_text, on_reasoning) for turn in turns]
        requests = [
            Request(turn, params, self.model.stop_tokens, stream, parents=parents)
            for turn, stream in zip(turns, streams, strict=True)
        ]
        with self.model.in_use():
            started, before = time.perf_counter(), dataclasses.replace(engine.warmup)
            logits = (scheduler := Scheduler(engine)).prefill(requests)
            logits[0, 0].item()  # This waits for the device, so that the clock is right.
            first_token = time.perf_counter()
            wide = [r.sequence.fork() for r in requests if keeps_wide and r.sequence.is_wide]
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
                kept_tokens=request.usage.kept_tokens,
                cache_bytes=copies * request.usage.cache_bytes,
                full_cache_bytes=params.num_beams * request.usage.full_cache_bytes,
                held_bytes=copies * request.usage.held_bytes,
                state_bytes=params.num_beams * request.usage.state_bytes,
                ttft_s=first_token - started,
                tokens_per_s=tokens_per_s,
                compiled=engine.compiled,
                warmup_s=warmup_s,
            )
            for turn, request, stream in zip(turns, requests, streams, strict=True)
        ]
        return Answered(answers, [request.sequence for request in requests], wide)

    def check_memory(self, layouts: list[Layout], parents: Sequence[Any] = ()) -> None:
        """Refuses prompts whose cache will not fit in memory, if nothing will be evicted."""
        method = self.repeater.method
        if method.evicts:
            return
        # Only a full repetition adds enough tokens to matter.
        tokens = [len(layout.plain) + method.doubles * len(layout.span) for layout in layouts]
        cached = sum(longest_parent(parents, layout.plain)[1] for layout in layouts)
        check_full_cache(self.engine, tokens, cached)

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


class PrefilledText(NamedTuple):
    pipeline: Pipeline
    text: str
    sequence: Any
    scores: Scores | None
    prompts: Prompts
    """The chat template, with its date fixed at the time of the prefill."""
    require_same_model: Callable[[str], None]
    """Raises if the model has changed since the text was prefilled."""
