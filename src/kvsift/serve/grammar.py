"""Constrains an answer to a JSON schema or to a tool call, with llguidance."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from kvsift.engine.sampler import Constraint
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size
from kvsift.protocol.bodies import Json
from kvsift.protocol.conversation import Tool
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import GenerationRequest
from kvsift.text.call_forms import JsonForm, ToolCall
from kvsift.text.output_stream import ChatStream
from kvsift.text.prompts import Prompts
from kvsift.text.response_parser import ResponseParser, State
from kvsift.text.tool_schemas import ToolSchema

MAX_SCHEMA_BYTES = 2**17
# Where whitespace is free, a small model can write it until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_STRING_OR_EXPONENT = re.compile(r'"(?:[^"\\]|\\.)*"|(?P<number>[0-9.]+e[+-][0-9]+)')


class _ByteTokens:
    """Shows llguidance a tokenizer that can give each token's bytes."""

    def __init__(self, prompts: Prompts) -> None:
        tokenizer, self._encode = prompts.tokenizer, prompts.encode_within
        self.tokens = list(map(tokenizer.token_bytes, range(len(tokenizer))))
        self.special_token_ids = sorted(prompts.marker_ids)
        self.eos_token_id, self.bos_token_id = tokenizer.eos_token_id, None

    def __call__(self, text: bytes) -> list[int]:
        return self._encode(text.decode(errors="replace"))


class Grammars:
    """Compiles schemas into llguidance's matchers, and caches them."""

    def __init__(self, prompts: Prompts, vocabulary: int, stops: list[int]) -> None:
        self._prompts, self.vocabulary, self._stops = prompts, vocabulary, stops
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
                message = "response_format lacks its json_schema."
                raise ApiError(400, message, param="response_format")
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
        tokenizer = self._prompts.tokenizer
        width, stops = max(self.vocabulary, len(tokenizer)), self._stops or None
        try:
            if hasattr(tokenizer, "token_bytes"):  # It is a GGUF file's.
                return LLTokenizer(TokenizerWrapper(_ByteTokens(self._prompts)), width, stops)
            return llguidance.hf.from_tokenizer(tokenizer, width, stops)
        except ValueError as error:
            message = f"A schema cannot be enforced with this tokenizer: {error}"
            raise KvsiftError(message) from error

    def _compile(self, field: str, grammar: str) -> LLMatcher:
        _require_small(field, len(grammar))
        return _checked(self.tokens, field, grammar)


@dataclass
class Grammar:
    """Constrains one answer by a matcher. The model may think first, or call a tool instead."""

    matcher: LLMatcher
    stream: ChatStream | None
    vocabulary: int
    is_a_call: bool
    may_call: bool
    _has_begun = False

    @property
    def is_done(self) -> bool:
        return self.matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_] | None:
        if self._is_unconstrained:
            return None
        allowed = allowed_by(self.matcher, self.vocabulary)
        allowed[self._opening_tokens()] = True
        return allowed

    def put(self, token: int) -> None:
        """Advances the matcher by a token. Call it before the stream gets that token."""
        if self._is_unconstrained or token in self._opening_tokens():
            return
        if self.stream and not self._has_begun:
            self.stream.stop_parsing(self.is_a_call)
        self._has_begun = True
        self.matcher.consume_token(token)

    @property
    def error(self) -> str:
        return self.matcher.get_error().partition("\n")[0]

    @property
    def _is_unconstrained(self) -> bool:
        """Whether the model has yet to reach its answer, or has called a tool instead."""
        if not (parser := self.stream and self.stream.parser):
            return False
        if parser.has_called:
            return self.may_call
        is_opening = bool(parser.held.strip())
        return parser.state is not State.ANSWER or is_opening

    def _opening_tokens(self) -> list[int]:
        if not (self.stream and self.stream.parser and self.stream.format):
            return []
        return self.stream.format.first_tokens(not self.stream.parser.has_thought, self.may_call)


class StrictTools:
    """Checks each call of a `strict` tool, and constrains JSON arguments as they are decoded."""

    def __init__(self, grammars: Grammars, tools: list[Tool]) -> None:
        self.grammars = grammars
        self._tools = {tool.function.name: tool for tool in tools if tool.function.strict}
        self._checkers = grammars.checkers(list(self._tools.values()))
        # Building llguidance's tokenizer later, on the scheduler's thread, would stall answers.
        self._tokens = grammars.tokens if self._tools else None

    def accepts(self, call: ToolCall) -> bool:
        if call.name not in self._tools:
            return True
        schema = ToolSchema(self._tools[call.name].function.parameters)
        arguments = schema.in_declared_order(json.loads(call.arguments))
        # llguidance takes no exponent in a number that has bounds.
        text = _STRING_OR_EXPONENT.sub(
            lambda match: f"{Decimal(match[0]):f}" if match["number"] else match[0],
            ToolCall.of(call.name, arguments).arguments,
        )
        checker = self._checkers[call.name].deep_copy()
        return checker.consume_tokens(list(text.encode())) and checker.is_accepting()

    def constraint(self, stream: ChatStream | None, grammar: Grammar | None) -> Constraint | None:
        """Returns one answer's constraint. Outside a strict call, `grammar` applies."""
        parser = stream.parser if stream else None
        if self._tools and parser and isinstance(parser.form, JsonForm):
            return _StrictCall(self, parser, parser.form, grammar)
        return grammar

    def matcher(self, name: str, written: str, closes_an_object: bool) -> LLMatcher | None:
        """Returns a matcher for the rest of the arguments, unless they have already gone wrong."""
        if name not in self._tools or self._tokens is None:
            return None
        matcher = self.grammars.arguments(self._tools[name], closes_an_object)
        fits = matcher.consume_tokens(self._tokens.tokenize_str(written))
        return matcher if fits and not matcher.is_accepting() else None


@dataclass
class _StrictCall:
    tools: StrictTools
    parser: ResponseParser
    form: JsonForm
    grammar: Grammar | None
    _matcher: LLMatcher | None = None
    _call_start: int | None = None  # Where the latest call whose name is known begins.

    @property
    def is_done(self) -> bool:
        return self.grammar is not None and self.grammar.is_done

    def allowed(self) -> NDArray[np.bool_] | None:
        parser, form = self.parser, self.form
        is_new_call = parser.state is State.CALL and parser.held_at != self._call_start
        if is_new_call and (head := form.before_arguments.match(parser.held)):
            self._call_start, written = parser.held_at, parser.held[head.end() :]
            self._matcher = self.tools.matcher(head["name"], written, form.holds_name)
        if self._matcher is not None:
            return allowed_by(self._matcher, self.tools.grammars.vocabulary)
        return self.grammar.allowed() if self.grammar else None

    def put(self, token: int) -> None:
        if self._matcher is not None:
            if not self._matcher.consume_token(token) or self._matcher.is_accepting():
                self._matcher = None
        elif self.grammar is not None:
            self.grammar.put(token)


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
