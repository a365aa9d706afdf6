"""An answer's tokens, as they come, to its reasoning, its text and its tool calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.text.call_forms import Ending, ToolCall, call_from_json
from kvsift.text.prompts import Prompts, TurnStart
from kvsift.text.response_parser import ResponseParser, Span, State
from kvsift.text.tool_schemas import EXACT_JSON, ToolSchema


def stop_texts(given: str | Sequence[str]) -> list[str]:
    stops = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(stop, str) for stop in stops):
        raise KvsiftError(f"stop must be a text or a list of texts, not {given!r}.")
    return [str(stop) for stop in stops if stop]


class StopText:
    """Holds back what may be the start of a stop, so that no part of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.is_armed = True
        """If not, a stop is text like any other."""
        self._stops, self._held = stops, ""

    def put(self, piece: str, last: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        if self.is_armed and (found := [at for s in self._stops if (at := text.find(s)) >= 0]):
            self.stopped = True
            return text[: min(found)]
        starts = range(0 if last else len(text))
        opening = (at for at in starts if any(_opens(text[at:], stop) for stop in self._stops))
        safe = next(opening, len(text))
        self._held = text[safe:]
        return text[:safe]


def _opens(text: str, stop: str) -> bool:
    return text != stop and stop.startswith(text)


_LEAD_TOKENS = 4


class Detokenizer:
    def __init__(self, tokenizer: Any, follows: Sequence[int] = ()) -> None:
        """If the text `follows` a prompt, its first token keeps any space that it begins with."""
        self._tokenizer = tokenizer
        self._ids = list(follows[-_LEAD_TOKENS:])
        self._given = len(self._ids)  # How many of `_ids` have been returned as text.

    def put(self, token: int) -> str:
        self._ids.append(token)
        # A replacement mark at the end is part of a character whose other bytes are still to come.
        piece = self._new_text()
        return "" if piece.endswith("\ufffd") else self._take(piece)

    def flush(self) -> str:
        return self._take(self._new_text())

    def _new_text(self) -> str:
        # The previous piece is decoded along, since a token's spacing depends on what precedes it.
        before, after = (
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for ids in (self._ids[: self._given], self._ids)
        )
        return after[len(before) :]

    def _take(self, piece: str) -> str:
        if piece:
            del self._ids[: self._given]
            self._given = len(self._ids)
        return piece


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    call: ToolCall | None = None


class _Trimmed:
    """Drops the whitespace at both ends of a stream, which only sets delimiters apart."""

    def __init__(self) -> None:
        self.has_begun, self._held = False, ""

    def put(self, piece: str) -> str:
        text = self._held + piece if self.has_begun else piece.lstrip()
        self.has_begun |= bool(text)
        self._held = text[len(text.rstrip()) :]
        return text.rstrip()


class OutputStream:
    """Takes all that the model writes as its answer."""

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
        self.ending = Ending.CUT_SHORT
        """How `end` takes the turn to have ended. Only the caller sees the token that ends one."""
        self.token_ends: list[int] = []
        """How many characters the model had written after each token."""
        self.origins: list[int] = []
        """Where each character of `text` lies among those. It may run ahead of `text`."""
        self._written = 0
        self._detokenizer, self._on_delta = Detokenizer(tokenizer, follows), on_delta

    def put(self, token: int) -> None:
        self._write(self._decode(token), Ending.MORE)
        self.token_ends.append(self._written)

    def end(self) -> None:
        self._write(self._detokenizer.flush(), self.ending)
        if self.token_ends:
            self.token_ends[-1] = self._written
        self._say("", last=True)

    def _decode(self, token: int) -> str:
        return self._detokenizer.put(token)

    def _write(self, piece: str, ending: Ending) -> None:
        self._written += len(piece)
        self._read(piece, ending)

    def _read(self, piece: str, ending: Ending) -> None:
        self.origins += range(self._written - len(piece), self._written)
        self._say(piece)

    def _say(self, piece: str, last: bool = False) -> None:
        if piece := self.stop.put(piece, last):
            self.text += piece
            self._tell(Delta(text=piece))

    def _tell(self, delta: Delta) -> None:
        if self._on_delta is not None:
            self._on_delta(delta)


class ChatStream(OutputStream):
    """Reads an assistant's turn in the model's response format."""

    def __init__(
        self,
        prompts: Prompts,
        stops: Sequence[str] = (),
        on_delta: Callable[[Delta], object] | None = None,
        start: TurnStart | None = None,
        accepts: Callable[[ToolCall], bool] | None = None,
    ) -> None:
        """By default the turn starts as it does after a lone message of the user's."""
        tokenizer, self.format = prompts.tokenizer, prompts.response_format
        written = start.written if start else ""
        super().__init__(
            tokenizer, stops, on_delta, prompts.plain(written[-64:]) if written else ()
        )
        tools = [tool for tool in prompts.arguments.get("tools") or () if isinstance(tool, dict)]
        functions = [tool.get("function", tool) for tool in tools]
        self._schemas = {str(f.get("name")): ToolSchema(f.get("parameters")) for f in functions}
        self._answer, self._thought = _Trimmed(), _Trimmed()
        self._bare_call: str | None = None
        self.parser: ResponseParser | None = None
        if self.format is not None:
            self.parser = ResponseParser(self.format, self._schemas, accepts)
            opening = start.opening if start else tokenizer.decode(prompts.closing)
            for event in self.parser.follow(opening, written):
                if isinstance(event, Span):
                    self._take(event)

    def take_the_rest(self, as_a_call: bool) -> None:
        """Stops parsing, since what a grammar shapes has no delimiters.

        A call is then a JSON object with its name and its arguments.
        """
        self.parser, self._bare_call = None, "" if as_a_call else None

    def _decode(self, token: int) -> str:
        if self.parser and self.format:
            keeps_markers = self.parser.state in (State.CALL, State.HEADER)
            marker = self.format.markers.get(token)
            if marker and (keeps_markers or token in self.format.delimiters):
                return self._detokenizer.flush() + marker
        return super()._decode(token)

    def _read(self, piece: str, ending: Ending) -> None:
        if self.parser is not None:
            for event in self.parser.feed(piece, ending):
                self._take(event)
        elif self._bare_call is not None:
            self._bare_call += piece
            if ending is not Ending.MORE:
                self._end_bare_call(self._bare_call)
        elif self.format is not None:
            self._take(Span(piece, self._written - len(piece), is_reasoning=False))
        else:
            super()._read(piece, ending)

    def _end_bare_call(self, text: str) -> None:
        self._bare_call = None
        try:
            self._take(call_from_json(EXACT_JSON.decode(text), self._schemas))
        except (RecursionError, ValueError):  # It was cut short.
            self._take(Span(text, self._written - len(text), is_reasoning=False))

    def _take(self, event: Span | ToolCall) -> None:
        if isinstance(event, ToolCall):
            if not self.stop.stopped:
                self.calls.append(event)
                self._tell(Delta(call=event))
            return
        trimmed = self._thought if event.is_reasoning else self._answer
        in_prompt = max(0, -event.start)
        trimmed.has_begun |= bool(event.text[:in_prompt].strip())
        text = event.text[in_prompt:] if trimmed.has_begun else event.text.lstrip()
        if not event.is_reasoning:
            end = event.start + len(event.text)
            self.origins += range(end - len(text), end)
            self._say(trimmed.put(text))
        elif piece := trimmed.put(text):
            self.reasoning += piece
            self._tell(Delta(reasoning=piece))
