"""What a reader, its documents and its chats share: from prompts to answers and their costs."""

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
from kvsift.text.prompts import Prompts, Turn, asking_about


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    reasoning: str = ""
    """What a model that thinks wrote before `text`."""
    token_ids: tuple[int, ...] = field(repr=False)
    """What the model generated, its end-of-sequence token included."""
    finish_reason: str
    """Either "stop", or "length" where `max_new_tokens` or the model's context ended it."""
    prompt_tokens: int
    """Without this turn's repetition."""
    repeated_tokens: int
    """What was repeated, windows included, without the connector."""
    read_tokens: int
    """The prompt as the model read it, with the connector and the repetition."""
    kept_tokens: int
    """Of those read, per KV head, averaged over the layers."""
    cache_bytes: int
    """The keys and values held once the prompt is cut."""
    full_cache_bytes: int
    """The same with nothing evicted."""
    held_bytes: int = 0
    """What was held from the first token until a late cut. Without one, `cache_bytes`."""
    state_bytes: int = 0
    """What recurrent and convolutional layers carry. It comes on top, and is never evicted."""
    ttft_s: float
    """From the start of reading to the first token."""
    tokens_per_s: float
    """After the first token, compiling aside. 0 where there was no second token."""
    compiled: bool
    warmup_s: float
    """Time spent compiling during this answer."""

    def __str__(self) -> str:
        return self.text


OnText = Callable[[str], object] | None


@dataclass
class TurnBuilder:
    """The `PromptSource` of one turn. It chooses the repetition while the turn is prefilled."""

    repeater: Repeater
    layout: Layout
    earlier: Scores | None = None
    question: int | None = None
    """Its tokens, where the question is known apart from the text."""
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
    """If asked for: each prompt as it stood before its late cut, if it had one."""


class Pipeline:
    def __init__(self, model: Model, plan: Plan, options: DecodeOptions = DEFAULT_DECODING) -> None:
        self.model, self.prompts = model, model.prompts
        self.engine = model.engine(plan.policy, plan.evicts, options)
        self.repeater = Repeater(plan.method, model, plan.policy.mode)

    def turn(
        self, turn: Turn, earlier: Scores | None = None, question: str | None = None
    ) -> TurnBuilder:
        asking = None if question is None else self.prompts.question_tokens(question)
        return TurnBuilder(self.repeater, self.repeater.planner.lay_out(turn), earlier, asking)

    def questions(
        self,
        pairs: Iterable[tuple[str, str]],
        prompts: Prompts,
        earlier: Scores | None = None,
        system: str | None = None,
    ) -> list[TurnBuilder]:
        return [
            self.turn(prompts.turn(asking_about(text, question, system)), earlier, question)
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
        """`parents` are left as they are."""
        sampling: Any = dict(options)
        quotes = Quotes.of(sampling.pop("keep", ()), sampling.pop("focus", None))
        ends, on_reasoning = (
            stop_texts(sampling.pop("stop", ())),
            sampling.pop("on_reasoning", None),
        )
        params, engine = SamplingParams.of(sampling), self.engine
        if not turns:
            return Answered([], [], [])
        for turn in turns:
            turn.quotes = quotes
        lengths = [len(turn.layout.plain) for turn in turns]
        most = engine.context.room_after(max(lengths), params.max_new_tokens)
        engine.context.require_one_rotation(lengths, most - 1)  # Refuses before any work.
        self.check_memory([turn.layout for turn in turns], parents)
        streams = [self._stream(turn.layout, ends, on_text, on_reasoning) for turn in turns]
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
        """Refuses prompts that nothing is evicted from, if their cache will not fit."""
        method = self.repeater.method
        if method.evicts:
            return
        # The other repetitions add little.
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
