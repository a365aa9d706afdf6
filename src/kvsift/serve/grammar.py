"""Holding an answer to a JSON schema, or to a tool call, with llguidance."""

import json
from functools import cached_property, lru_cache
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from kvsift.engine.output_stream import ChatStream, OutputStream
from kvsift.errors import KvsiftError
from kvsift.io.units import size
from kvsift.models.responses import CALLS, REASONING_FIELDS, ResponseFormat
from kvsift.serve.errors import ApiError
from kvsift.serve.protocol import Generation, Json, Tool

LARGEST_SCHEMA = 2**17  # Bytes.
# Where whitespace is free, a small model can write it until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_OPENING = 24  # Tokens. A delimiter may hold a tool's name.
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, stops: list[int]) -> None:
        self._tokenizer, self._vocabulary, self._stops = tokenizer, vocabulary, stops
        self._compiled = lru_cache(32)(self._compile)

    def matcher(self, asked: Generation, tools: list[Tool]) -> LLMatcher | None:
        """For a call of one of `tools`, or else for the request's format. None for free text."""
        if tools:
            return self._compiled("tools", "start: " + " | ".join(map(_call, tools)))
        format = asked.response_format
        if format.type == "text":
            return None
        schema: Json = {"type": "object"}
        if format.type == "json_schema":
            if format.json_schema is None:
                raise ApiError(
                    400, "response_format lacks its json_schema.", param="response_format"
                )
            schema = format.json_schema.definition
        return self._compiled("response_format", f"start: {_json(schema)}")

    @cached_property
    def _tokens(self) -> LLTokenizer:
        width = max(self._vocabulary, len(self._tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, width, self._stops or None)
        except ValueError as error:
            raise KvsiftError(
                f"A schema cannot be enforced with this tokenizer: {error}"
            ) from error

    def _compile(self, field: str, grammar: str) -> LLMatcher:
        if len(grammar) > LARGEST_SCHEMA:
            message = f"The schema in {field} is over this server's {size(LARGEST_SCHEMA)}."
            raise ApiError(400, message, param=field)
        matcher = LLMatcher(self._tokens, grammar, log_level=0)
        matcher.compute_bitmask()  # Some faults show only here.
        if matcher.is_error():
            reason = " ".join(matcher.get_error().partition("\n")[0].split())[:300]
            raise ApiError(400, f"The schema in {field} cannot be enforced: {reason}", param=field)
        return matcher


class Grammar:
    """One answer's `Constraint`. The model may think first, or call a tool in its place."""

    def __init__(
        self,
        matcher: LLMatcher,
        stream: OutputStream,
        format: ResponseFormat | None,
        *,
        is_a_call: bool,
        may_call: bool,
        vocabulary: int,
    ) -> None:
        self._matcher, self._is_a_call, self._vocabulary = (
            matcher.deep_copy(),
            is_a_call,
            vocabulary,
        )
        self._stream = stream if isinstance(stream, ChatStream) else None
        self._format, self._may_call = format if self._stream else None, may_call and not is_a_call
        self._has_begun = False
        self._opening: int | None = None  # Tokens since one that begins a thought or a call.

    @property
    def is_done(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_] | None:
        if self._is_free:
            return None
        packed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(packed, count=self._vocabulary, bitorder="little").view(np.bool_)
        allowed[self._openers()] = True
        return allowed

    def put(self, token: int) -> None:
        """Before the stream is given it."""
        if self._is_free:
            is_open = self._stream and (self._stream.is_thinking or self._stream.is_calling)
            self._opening = None if is_open or self._opening is None else self._opening + 1
        elif token in self._openers():
            self._opening = 0
        else:
            if self._stream and not self._has_begun:
                self._stream.take_the_rest(self._is_a_call)
            self._has_begun = True
            self._matcher.consume_token(token)

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    @property
    def _is_free(self) -> bool:
        if self._has_begun or (stream := self._stream) is None:
            return False
        is_opening = self._opening is not None and self._opening < _LONGEST_OPENING
        return stream.is_thinking or (self._may_call and stream.is_calling) or is_opening

    def _openers(self) -> list[int]:
        if self._has_begun or self._format is None or self._stream is None:
            return []
        thoughts = () if self._stream.has_thought else REASONING_FIELDS
        return self._format.first_tokens(thoughts + (CALLS,) * self._may_call)


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def _call(tool: Tool) -> str:
    """In Lark, so that each schema stays the root of its own references."""
    opening = f'{{"name": {json.dumps(tool.function.name)}, "arguments": '
    schema = tool.function.parameters or _NO_PARAMETERS
    if "properties" in schema:  # A function takes no arguments but its own.
        schema = _NO_PARAMETERS | schema
    return f'{json.dumps(opening)} {_json(schema)} "}}"'
