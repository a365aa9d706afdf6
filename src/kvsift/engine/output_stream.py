"""An answer's tokens, as they come, to its reasoning, its text and its tool calls."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.stop_text import StopText
from kvsift.models.prompts import Prompts
from kvsift.models.responses import CALLS, CONTENT, REASONING_FIELDS


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """As JSON."""


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    call: ToolCall | None = None


class _Trimmed:
    """Drops the whitespace at both ends of a stream, which only sets delimiters apart."""

    def __init__(self) -> None:
        self._held: str | None = None

    def put(self, piece: str) -> str:
        text = piece.lstrip() if self._held is None else self._held + piece
        if text:
            self._held = text[len(text.rstrip()) :]
        return text.rstrip()


class OutputStream:
    """All that the model writes is its answer."""

    is_thinking = False
    """Whether it has yet to reach its answer."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Sequence[str] = (),
        on_delta: Callable[[Delta], object] | None = None,
        follows: Sequence[int] = (),
    ) -> None:
        self.text = self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.stop = StopText(stops)
        self._detokenizer, self._on_delta = Detokenizer(tokenizer, follows), on_delta

    def put(self, token: int) -> None:
        self._read(self._detokenizer.put(token))

    def end(self) -> None:
        self._read(self._detokenizer.flush())
        self._say("", last=True)

    def _read(self, piece: str) -> None:
        self._say(piece)

    def _say(self, piece: str, last: bool = False) -> None:
        if piece := self.stop.put(piece, last):
            self.text += piece
            self._tell(Delta(text=piece))

    def _tell(self, delta: Delta) -> None:
        if self._on_delta is not None:
            self._on_delta(delta)


class ChatStream(OutputStream):
    """An assistant's turn, read by the model's response template."""

    def __init__(
        self,
        prompts: Prompts,
        stops: Sequence[str] = (),
        on_delta: Callable[[Delta], object] | None = None,
    ) -> None:
        super().__init__(prompts.tokenizer, stops, on_delta)
        self._format, self._parser = prompts.response_format, None
        self._trimmed = {"text": _Trimmed(), "reasoning": _Trimmed()}
        self.has_thought = self.is_calling = False
        self._unread = ""  # Since the parser last gave anything.
        self._bare_call: str | None = None
        if self._format is not None:
            closing = prompts.tokenizer.decode(prompts.closing)
            self._parser = self._format.parser(closing, prompts.arguments.get("tools"))
            self.is_thinking = self._format.opens_its_answer
            for event in self._parser.initial_events:
                self._follow(event)

    def take_the_rest(self, as_a_call: bool) -> None:
        """What a grammar shapes has no delimiters. A call is then its name and its arguments."""
        self._parser, self._bare_call = None, "" if as_a_call else None

    def put(self, token: int) -> None:
        if self._parser and self._format and (own := self._format.delimiters.get(token)):
            self._read(self._detokenizer.flush() + own)
        else:
            super().put(token)

    def end(self) -> None:
        self._read(self._detokenizer.flush())
        if (parser := self._parser) is not None:
            self._parse(lambda: parser.finalize()[1])
        elif (text := self._bare_call) is not None:
            try:
                self._call(json.loads(text))
            except ValueError:  # It was cut short.
                self._say(text)
        self._parser = self._bare_call = None
        super().end()

    def _read(self, piece: str) -> None:
        if (parser := self._parser) is not None:
            self._unread += piece
            self._parse(lambda: parser.feed(piece))
        elif self._bare_call is not None:
            self._bare_call += piece
        else:
            self._say(piece)

    def _parse(self, events: Callable[[], list[dict[str, Any]]]) -> None:
        try:
            for event in events():
                self._follow(event)
                self._take(event)
        except (KeyError, TypeError, ValueError):  # A malformed call is text, as is all after it.
            self._parser, self.is_thinking = None, False
            self._say(self._unread)

    def _follow(self, event: dict[str, Any]) -> None:
        assert self._format is not None
        if event["type"] == "region_open":
            self.is_thinking = event["field"] in REASONING_FIELDS
            self.is_calling |= event["field"] == CALLS
        elif event["type"] == "region_close" and event["field"] in REASONING_FIELDS:
            self.is_thinking, self.has_thought = self._format.opens_its_answer, True

    def _take(self, event: dict[str, Any]) -> None:
        kind, field = event["type"], event["field"]
        if kind == "region_close" and field == CALLS:
            for own in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                self._call(own["function"])
        elif kind != "region_chunk" or field == CALLS:
            return
        elif field == CONTENT:
            self._say(self._trimmed["text"].put(event["text"]))
        elif field in REASONING_FIELDS and (piece := self._trimmed["reasoning"].put(event["text"])):
            self.reasoning += piece
            self._tell(Delta(reasoning=piece))
        self._unread = self._unread.rpartition(event.get("text") or self._unread or " ")[2]

    def _call(self, function: dict[str, Any]) -> None:
        name, given = function["name"], function.get("arguments", {})
        if not isinstance(name, str):
            raise TypeError(name)
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        self.calls.append(call := ToolCall(name, text))
        self._tell(Delta(call=call))
