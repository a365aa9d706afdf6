"""Decodes generated tokens as they arrive, into reasoning, answer text and tool calls."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.text.call_forms import Ending, ToolCall, call_from_json
from kvsift.text.prompts import Prompts, TurnStart
from kvsift.text.response_parser import ResponseParser, Span, State
from kvsift.text.tool_schemas import EXACT_JSON, ToolSchema

_CONTEXT_TOKENS = 4


def stop_texts(stop_option: str | Sequence[str]) -> list[str]:
    stops = stop_option if isinstance(stop_option, list | tuple) else [stop_option]
    if not all(isinstance(stop, str) for stop in stops):
        raise KvsiftError(f"stop must be a text or a list of texts, not {stop_option!r}.")
    return [str(stop) for stop in stops if stop]


class StopText:
    """Ends a stream at a stop string, and buffers any text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found: str | None = None
        """The stop string that ended the stream."""
        self.is_enabled = True
        """While this is False, stop strings pass through as ordinary text."""
        self._stops, self._buffer = stops, ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def put(self, piece: str, last: bool) -> str:
        """Returns the text that is safe to send. `last` flushes the buffer."""
        if self.stopped:
            return ""
        text = self._buffer + piece
        if self.is_enabled and (hits := [stop for stop in self._stops if stop in text]):
            self.found = min(hits, key=text.find)
            return text[: text.find(self.found)]
        starts = range(0 if last else len(text))
        safe = next((i for i in starts if self._is_partial_stop(text[i:])), len(text))
        self._buffer = text[safe:]
        return text[:safe]

    def _is_partial_stop(self, text: str) -> bool:
        return any(text != stop and stop.startswith(text) for stop in self._stops)


class Detokenizer:
    """Decodes a token at a time. `follows` is the prompt, which decides the leading space."""

    def __init__(self, tokenizer: Any, follows: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._ids = list(follows[-_CONTEXT_TOKENS:])
        self._emitted = len(self._ids)  # How many of `_ids` have been returned as text.

    def put(self, token: int) -> str:
        self._ids.append(token)
        # A trailing U+FFFD is an incomplete character, whose other bytes are still to come.
        piece = self._new_text()
        return "" if piece.endswith("\ufffd") else self._emit(piece)

    def flush(self) -> str:
        return self._emit(self._new_text())

    def _new_text(self) -> str:
        # The previous piece is decoded too, since a token's spacing depends on what precedes it.
        before, after = (
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for ids in (self._ids[: self._emitted], self._ids)
        )
        return after[len(before) :]

    def _emit(self, piece: str) -> str:
        if piece:
            del self._ids[: self._emitted]
            self._emitted = len(self._ids)
        return piece


class _Stripper:
    """Strips a stream's leading and trailing whitespace, which only pads the delimiters."""

    def __init__(self) -> None:
        self.has_begun, self._buffer = False, ""

    def put(self, piece: str) -> str:
        text = self._buffer + piece if self.has_begun else piece.lstrip()
        self.has_begun |= bool(text)
        self._buffer = text[len(text.rstrip()) :]
        return text.rstrip()


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    call: ToolCall | None = None


class OutputStream:
    """Streams all that the model writes as answer text, up to a stop string."""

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
        """Why generation ended. The caller sets this before `end`, since only it sees the EOS."""
        self.token_ends: list[int] = []
        """How many characters the model had written after each token."""
        self.origins: list[int] = []
        """For each character in `text` or still buffered, its offset in the model's output."""
        self._decoded_length = 0
        self._detokenizer = Detokenizer(tokenizer, follows)
        self._notify = on_delta or (lambda _: None)

    @property
    def is_reasoning(self) -> bool:
        return False

    def put(self, token: int) -> None:
        self._write(self._decode(token), Ending.MORE)
        self.token_ends.append(self._decoded_length)

    def end(self) -> None:
        self._write(self._detokenizer.flush(), self.ending)
        if self.token_ends:
            self.token_ends[-1] = self._decoded_length
        self._emit_text("", last=True)

    def _decode(self, token: int) -> str:
        return self._detokenizer.put(token)

    def _write(self, piece: str, ending: Ending) -> None:
        self._decoded_length += len(piece)
        self._parse(piece, ending)

    def _parse(self, piece: str, ending: Ending) -> None:
        self.origins += range(self._decoded_length - len(piece), self._decoded_length)
        self._emit_text(piece)

    def _emit_text(self, piece: str, last: bool = False) -> None:
        if piece := self.stop.put(piece, last):
            self.text += piece
            self._notify(Delta(text=piece))


class ChatStream(OutputStream):
    """Splits an assistant's turn into reasoning, answer text and tool calls."""

    def __init__(
        self,
        prompts: Prompts,
        stops: Sequence[str] = (),
        on_delta: Callable[[Delta], object] | None = None,
        start: TurnStart | None = None,
        accepts: Callable[[ToolCall], bool] | None = None,
    ) -> None:
        """Without `start`, the turn is taken to follow a single user message."""
        tokenizer, self.format = prompts.tokenizer, prompts.response_format
        written = start.written if start else ""
        super().__init__(
            tokenizer, stops, on_delta, prompts.plain(written[-64:]) if written else ()
        )
        tools = [tool for tool in prompts.arguments.get("tools") or () if isinstance(tool, dict)]
        functions = [tool.get("function", tool) for tool in tools]
        self._schemas = {str(f.get("name")): ToolSchema(f.get("parameters")) for f in functions}
        self._answer, self._reasoning = _Stripper(), _Stripper()
        self._json_call: str | None = None
        self.parser: ResponseParser | None = None
        if self.format is not None:
            self.parser = ResponseParser(self.format, self._schemas, accepts)
            opening = start.opening if start else tokenizer.decode(prompts.closing)
            for event in self.parser.follow(opening, written):
                if isinstance(event, Span):
                    self._emit(event)

    @property
    def is_reasoning(self) -> bool:
        return self.parser is not None and self.parser.state is State.REASONING

    def stop_parsing(self, as_a_call: bool) -> None:
        """Stops looking for delimiters, which grammar-constrained output does not have.

        With `as_a_call`, the rest is one JSON object that holds a tool's name and arguments.
        """
        self.parser, self._json_call = None, "" if as_a_call else None

    def _decode(self, token: int) -> str:
        if self.parser and self.format:
            keeps_markers = self.parser.state in (State.CALL, State.HEADER)
            marker = self.format.markers.get(token)
            if marker and (keeps_markers or token in self.format.delimiters):
                return self._detokenizer.flush() + marker
        return super()._decode(token)

    def _parse(self, piece: str, ending: Ending) -> None:
        if self.parser is not None:
            for event in self.parser.feed(piece, ending):
                self._emit(event)
        elif self._json_call is not None:
            self._json_call += piece
            if ending is not Ending.MORE:
                self._end_json_call(self._json_call)
        elif self.format is not None:
            self._emit(Span(piece, self._decoded_length - len(piece), is_reasoning=False))
        else:
            super()._parse(piece, ending)

    def _end_json_call(self, text: str) -> None:
        self._json_call = None
        try:
            self._emit(call_from_json(EXACT_JSON.decode(text), self._schemas))
        except (RecursionError, ValueError):  # The JSON was truncated.
            self._emit(Span(text, self._decoded_length - len(text), is_reasoning=False))

    def _emit(self, event: Span | ToolCall) -> None:
        if isinstance(event, ToolCall):
            if not self.stop.stopped:
                self.calls.append(event)
                self._notify(Delta(call=event))
            return
        stripper = self._reasoning if event.is_reasoning else self._answer
        in_prompt = max(0, -event.start)
        stripper.has_begun |= bool(event.text[:in_prompt].strip())
        text = event.text[in_prompt:] if stripper.has_begun else event.text.lstrip()
        if not event.is_reasoning:
            end = event.start + len(event.text)
            self.origins += range(end - len(text), end)
            self._emit_text(stripper.put(text))
        elif piece := stripper.put(text):
            self.reasoning += piece
            self._notify(Delta(reasoning=piece))
