"""Splitting an assistant's turn, as it is written, into reasoning, answer and tool calls."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import regex

from kvsift.text.call_forms import Ending, Schemas, ToolCall
from kvsift.text.responses import ResponseFormat


class State(Enum):
    HEADER = auto()
    """Between two parts of a format whose answer has a delimiter of its own."""
    REASONING = auto()
    ANSWER = auto()
    CALL = auto()
    VERBATIM = auto()
    """After a call that could not be read. A call quoted inside it must not be taken for one."""


class Span(NamedTuple):
    text: str
    start: int
    """Where it lies in what the model wrote. It is negative within the prompt."""
    is_reasoning: bool


class ResponseParser:
    def __init__(
        self,
        format: ResponseFormat,
        schemas: Schemas,
        accepts: Callable[[ToolCall], bool] | None = None,
    ) -> None:
        """A call is text unless its tool is among `schemas`, and `accepts` it."""
        self._format, self._schemas, self._accepts = format, schemas, accepts
        self.form = format.calls if schemas else None
        self._outside = State.HEADER if format.answer.opening else State.ANSWER
        begins_in_thought = format.reasoning and not format.reasoning.opening
        self.state = State.REASONING if begins_in_thought else self._outside
        self.held = ""
        """Text that may be the start of a delimiter, or a call that is not yet complete."""
        self.held_at = 0
        self.has_thought = self.has_called = self._has_answered = False

    def follow(self, opening: str, written: str) -> list[Span | ToolCall]:
        """Reads the end of the prompt: how the template opens the turn, and what it continues."""
        answer, reasoning = self._format.answer, self._format.reasoning
        delimiters = [(answer.opening, State.ANSWER)]
        if reasoning:
            delimiters += [(reasoning.opening, State.REASONING), (reasoning.closing, self._outside)]
        found = [
            (match.start(), state)
            for delimiter, state in delimiters
            for match in (delimiter.finditer(opening) if delimiter else ())
        ]
        for _, state in sorted(found, key=lambda place: place[0]):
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
        """Gives out the text before the next delimiter. Returns whether it passed one."""
        found = []
        for delimiter, state in self._delimiters():
            match = delimiter and delimiter.search(self.held, partial=ending is Ending.MORE)
            if match and match[0] and not self._is_mention(match, state):
                found.append((match, state))
        if not found:
            self._give(events, len(self.held))
            return False
        match, state = min(found, key=lambda pair: (pair[0].start(), pair[0].partial))
        self._give(events, match.start())
        if match.partial:
            return False
        if state is not State.CALL:
            self._take(len(match[0]))
        self._enter(state)
        return True

    def _read_call(self, events: list[Span | ToolCall], ending: Ending) -> bool:
        assert self.form is not None
        try:
            reading = self.form.read(self.held, self._schemas, ending)
            if reading is None and ending is Ending.MORE:
                return False
            if reading and self._accepts and not all(map(self._accepts, reading.calls)):
                reading = None
        except (RecursionError, ValueError):
            reading = None
        if reading:
            events += reading.calls
            self._take(reading.length)
        self.state = self._outside if reading else State.VERBATIM
        return True

    def _delimiters(self) -> list[tuple[regex.Pattern | None, State]]:
        """Returns the delimiters that mean something here, each with the state that it leads to."""
        answer, reasoning = self._format.answer, self._format.reasoning
        onward = [(answer.opening, State.ANSWER), (self.form and self.form.opening, State.CALL)]
        if self.state is State.VERBATIM:
            return []
        if self.state is State.REASONING:
            assert reasoning is not None
            return [(reasoning.closing, self._outside), *([] if reasoning.opening else onward)]
        closing = (answer.closing, self._outside)
        if self.state is not self._outside:
            return [closing]
        return [closing, (reasoning and reasoning.opening, State.REASONING), *onward]

    def _is_mention(self, match: regex.Match, leads_to: State) -> bool:
        """A model thinks once, before it answers. After that, the tag is part of its answer."""
        if not (self.state is State.ANSWER and leads_to is State.REASONING):
            return False
        return self.has_thought or self._has_answered or bool(self.held[: match.start()].strip())

    def _enter(self, state: State) -> None:
        self.has_thought |= self.state is State.REASONING and state is not State.REASONING
        self.has_called |= state is State.CALL
        self.state = state

    def _give(self, events: list[Span | ToolCall], length: int) -> None:
        start, text = self.held_at, self._take(length)
        if text and self.state is not State.HEADER:
            events.append(Span(text, start, self.state is State.REASONING))
            self._has_answered |= self.state is State.ANSWER and not text.isspace()

    def _take(self, length: int) -> str:
        text, self.held = self.held[:length], self.held[length:]
        self.held_at += length
        return text
