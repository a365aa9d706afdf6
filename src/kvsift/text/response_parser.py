"""A streaming parser that splits an assistant's turn into reasoning, answer and tool calls."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import regex

from kvsift.text.call_forms import Ending, Schemas, ToolCall
from kvsift.text.responses import ResponseFormat


class State(Enum):
    HEADER = auto()
    """The parser is between parts, in a format where the answer has an opening delimiter."""
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()
    VERBATIM = auto()
    """A call was malformed. The rest is text, so that a call quoted inside it is not run."""


class Span(NamedTuple):
    text: str
    start: int
    """The offset in the model's output. It is negative for text from the prompt."""
    is_reasoning: bool


class ResponseParser:
    def __init__(
        self,
        format: ResponseFormat,
        schemas: Schemas,
        accepts: Callable[[ToolCall], bool] | None = None,
    ) -> None:
        """A call is treated as text unless its tool is in `schemas` and `accepts` passes it."""
        self._format, self._schemas, self._accepts = format, schemas, accepts
        self.form = format.calls if schemas else None
        self._base_state = State.HEADER if format.answer.opening else State.ANSWER
        begins_in_reasoning = format.reasoning and not format.reasoning.opening
        self.state = State.REASONING if begins_in_reasoning else self._base_state
        self.held = ""
        """Text that may be the start of a delimiter, or a call that is not yet complete."""
        self.held_at = 0
        """The offset of `held` in the model's output."""
        self.has_thought = self.has_called = self._has_answered = False

    def follow(self, opening: str, written: str) -> list[Span | ToolCall]:
        """Parses the part of the turn that is in the prompt, as `TurnStart` describes it."""
        answer, reasoning = self._format.answer, self._format.reasoning
        delimiters = [(answer.opening, State.ANSWER)]
        if reasoning:
            delimiters.append((reasoning.opening, State.REASONING))
            delimiters.append((reasoning.closing, self._base_state))
        matches = [
            (match.start(), state)
            for delimiter, state in delimiters
            for match in (delimiter.finditer(opening) if delimiter else ())
        ]
        for _, state in sorted(matches, key=lambda place: place[0]):
            self._enter(state)
        self.has_thought &= not written
        self.held_at = -len(written)
        return self.feed(written)

    def feed(self, piece: str, ending: Ending = Ending.MORE) -> list[Span | ToolCall]:
        self.held += piece
        events: list[Span | ToolCall] = []
        while (self._read_call if self.state is State.CALL else self._read_text)(events, ending):
            pass
        return events

    def _read_text(self, events: list[Span | ToolCall], ending: Ending) -> bool:
        """Emits the text before the next delimiter, and returns whether it reached one."""
        matches = []
        for delimiter, state in self._delimiters():
            match = delimiter and delimiter.search(self.held, partial=ending is Ending.MORE)
            if match and match[0] and not self._is_mention(match, state):
                matches.append((match, state))
        if not matches:
            self._emit(events, len(self.held))
            return False
        match, state = min(matches, key=lambda pair: (pair[0].start(), pair[0].partial))
        self._emit(events, match.start())
        if match.partial:
            return False
        if state is not State.CALL:
            self._consume(len(match[0]))
        self._enter(state)
        return True

    def _read_call(self, events: list[Span | ToolCall], ending: Ending) -> bool:
        assert self.form is not None
        try:
            parsed = self.form.read(self.held, self._schemas, ending)
            if parsed is None and ending is Ending.MORE:
                return False
            if parsed and self._accepts and not all(map(self._accepts, parsed.calls)):
                parsed = None
        except (RecursionError, ValueError):
            parsed = None
        if parsed:
            events += parsed.calls
            self._consume(parsed.length)
        self.state = self._base_state if parsed else State.VERBATIM
        return True

    def _delimiters(self) -> list[tuple[regex.Pattern | None, State]]:
        """Returns the delimiters that apply in this state, each with the state it leads to."""
        answer, reasoning = self._format.answer, self._format.reasoning
        next_parts = [(answer.opening, State.ANSWER), (self.form and self.form.opening, State.CALL)]
        if self.state is State.VERBATIM:
            return []
        if self.state is State.REASONING:
            assert reasoning is not None
            closing = (reasoning.closing, self._base_state)
            return [closing] if reasoning.opening else [closing, *next_parts]
        closing = (answer.closing, self._base_state)
        if self.state is not self._base_state:
            return [closing]
        return [closing, (reasoning and reasoning.opening, State.REASONING), *next_parts]

    def _is_mention(self, match: regex.Match, leads_to: State) -> bool:
        """Returns whether a reasoning tag is mere text. A model reasons once, before it answers."""
        if not (self.state is State.ANSWER and leads_to is State.REASONING):
            return False
        return self.has_thought or self._has_answered or bool(self.held[: match.start()].strip())

    def _enter(self, state: State) -> None:
        self.has_thought |= self.state is State.REASONING and state is not State.REASONING
        self.has_called |= state is State.CALL
        self.state = state

    def _emit(self, events: list[Span | ToolCall], length: int) -> None:
        start, text = self.held_at, self._consume(length)
        if text and self.state is not State.HEADER:
            events.append(Span(text, start, self.state is State.REASONING))
            self._has_answered |= self.state is State.ANSWER and not text.isspace()

    def _consume(self, length: int) -> str:
        text, self.held = self.held[:length], self.held[length:]
        self.held_at += length
        return text
