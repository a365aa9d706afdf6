"""Constrains an answer to a JSON schema or to a tool call, with llguidance."""

import json
from functools import cached_property, lru_cache
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from kvsift.errors import KvsiftError
from kvsift.io.sizes import size
from kvsift.serve.bodies import Json
from kvsift.serve.errors import ApiError
from kvsift.serve.messages import Tool
from kvsift.serve.protocol import GenerationRequest
from kvsift.text.output_stream import ChatStream, OutputStream
from kvsift.text.response_parser import State

MAX_SCHEMA_BYTES = 2**17
# Where whitespace is free, a small model can write it until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Grammars:
    """Compiles schemas into llguidance's matchers, and caches them."""

    def __init__(self, tokenizer: Any, vocabulary: int, stops: list[int]) -> None:
        self._tokenizer, self._vocabulary, self._stops = tokenizer, vocabulary, stops
        self._compiled = lru_cache(32)(self._compile)
        self._bytes = LLTokenizer("byte")

    def matcher(self, request: GenerationRequest, tools: list[Tool]) -> LLMatcher | None:
        """Returns a matcher for a call of one of `tools`, or else for any `response_format`."""
        if tools:
            return self._compiled("tools", "start: " + " | ".join(map(_call, tools)))
        format = request.response_format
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

    def checkers(self, tools: list[Tool]) -> dict[str, LLMatcher]:
        """Returns, by name, a matcher over bytes for each tool's arguments."""
        grammars = {tool.function.name: f"start: {_arguments(tool)}" for tool in tools}
        _require_small("tools", sum(map(len, grammars.values())))
        return {name: _checked(self._bytes, "tools", text) for name, text in grammars.items()}

    def arguments(self, tool: Tool, closes_an_object: bool) -> LLMatcher:
        """Returns a matcher for the JSON arguments of a call that the model has opened."""
        # A tokenizer often has one token for the last braces and the line break after them.
        ending = ' "}"' * closes_an_object + r' "\n"?'
        grammar = rf"start: /[ \n]/? {_arguments(tool)}{ending}"
        return LLMatcher(self.tokens, grammar, log_level=0)

    @cached_property
    def tokens(self) -> LLTokenizer:
        width = max(self._vocabulary, len(self._tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, width, self._stops or None)
        except ValueError as error:
            raise KvsiftError(
                f"A schema cannot be enforced with this tokenizer: {error}"
            ) from error

    def _compile(self, field: str, grammar: str) -> LLMatcher:
        _require_small(field, len(grammar))
        return _checked(self.tokens, field, grammar)


class Grammar:
    """Constrains one answer by a matcher. The model may think first, or call a tool instead."""

    def __init__(
        self,
        matcher: LLMatcher,
        stream: OutputStream,
        vocabulary: int,
        is_a_call: bool,
        may_call: bool,
    ) -> None:
        self._matcher, self._vocabulary = matcher.deep_copy(), vocabulary
        self._stream = stream if isinstance(stream, ChatStream) else None
        self._is_a_call, self._may_call = is_a_call, may_call and not is_a_call
        self._has_begun = False

    @property
    def is_done(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_] | None:
        if self._is_unconstrained:
            return None
        allowed = allowed_by(self._matcher, self._vocabulary)
        allowed[self._opening_tokens()] = True
        return allowed

    def put(self, token: int) -> None:
        """Advances the matcher by a token. Call it before the stream gets that token."""
        if self._is_unconstrained or token in self._opening_tokens():
            return
        if self._stream and not self._has_begun:
            self._stream.take_the_rest(self._is_a_call)
        self._has_begun = True
        self._matcher.consume_token(token)

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]

    @property
    def _is_unconstrained(self) -> bool:
        """Whether the model has yet to reach its answer, or has called a tool instead."""
        if not (parser := self._stream and self._stream.parser):
            return False
        if parser.has_called:
            return self._may_call
        is_opening = bool(parser.held.strip())
        return parser.state is not State.ANSWER or is_opening

    def _opening_tokens(self) -> list[int]:
        if not (self._stream and self._stream.parser and self._stream.format):
            return []
        return self._stream.format.first_tokens(not self._stream.parser.has_thought, self._may_call)


def allowed_by(matcher: LLMatcher, vocabulary: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(packed, count=vocabulary, bitorder="little").view(np.bool_)


def _require_small(field: str, grammar_bytes: int) -> None:
    if grammar_bytes > MAX_SCHEMA_BYTES:
        message = f"The schema in {field} is over this server's {size(MAX_SCHEMA_BYTES)}."
        raise ApiError(400, message, param=field)


def _checked(tokens: LLTokenizer, field: str, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokens, grammar, log_level=0)
    matcher.compute_bitmask()  # llguidance finds some errors only when it computes a mask.
    if matcher.is_error():
        reason = " ".join(matcher.get_error().partition("\n")[0].split())[:300]
        raise ApiError(400, f"The schema in {field} cannot be enforced: {reason}", param=field)
    return matcher


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def _arguments(tool: Tool) -> str:
    schema = tool.function.parameters or _NO_PARAMETERS
    if "properties" in schema:  # A function takes only the arguments that it declares.
        schema = _NO_PARAMETERS | schema
    return _json(schema)


def _call(tool: Tool) -> str:
    """Returns a call's grammar in Lark, so that each schema stays the root of its `$ref`s."""
    opening = f'{{"name": {json.dumps(tool.function.name)}, "arguments": '
    return f'{json.dumps(opening)} {_arguments(tool)} "}}"'
