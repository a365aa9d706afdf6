"""Holds the calls of tools with `strict: true` to their schemas, when no call is required."""

import json
import re
from decimal import Decimal

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from kvsift.engine.sampler import Constraint
from kvsift.serve.grammar import Grammar, Grammars, allowed_by
from kvsift.serve.messages import Tool
from kvsift.text.call_forms import JsonForm, ToolCall
from kvsift.text.output_stream import ChatStream, OutputStream
from kvsift.text.response_parser import ResponseParser, State
from kvsift.text.tool_schemas import ToolSchema

_STRING_OR_EXPONENT = re.compile(r'"(?:[^"\\]|\\.)*"|(?P<number>[0-9.]+e[+-][0-9]+)')


class StrictTools:
    """Checks every finished call, and constrains JSON arguments while they are decoded."""

    def __init__(self, grammars: Grammars, tools: list[Tool]) -> None:
        self._grammars = grammars
        self._tools = {tool.function.name: tool for tool in tools if tool.function.strict}
        self._checkers = grammars.checkers(list(self._tools.values()))
        # The tokenizer is built here, since on the scheduler's thread that would stall answers.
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

    def constraint(
        self, stream: OutputStream, grammar: Grammar | None, vocabulary: int
    ) -> Constraint | None:
        """Returns one answer's constraint. Outside a strict call, `grammar` applies."""
        parser = stream.parser if isinstance(stream, ChatStream) else None
        if self._tools and parser and isinstance(parser.form, JsonForm):
            return _StrictCallConstraint(self, parser, parser.form, grammar, vocabulary)
        return grammar

    def matcher(self, name: str, written: str, closes_an_object: bool) -> LLMatcher | None:
        """Returns a matcher for the rest of the arguments, unless they have already gone wrong."""
        if name not in self._tools or self._tokens is None:
            return None
        matcher = self._grammars.arguments(self._tools[name], closes_an_object)
        fits = matcher.consume_tokens(self._tokens.tokenize_str(written))
        return matcher if fits and not matcher.is_accepting() else None


class _StrictCallConstraint:
    def __init__(
        self,
        tools: StrictTools,
        parser: ResponseParser,
        form: JsonForm,
        grammar: Grammar | None,
        vocabulary: int,
    ) -> None:
        self._tools, self._parser, self._form = tools, parser, form
        self._grammar, self._vocabulary = grammar, vocabulary
        self._matcher: LLMatcher | None = None
        self._call_start: int | None = None  # Where the latest call whose name is known begins.

    @property
    def is_done(self) -> bool:
        return self._grammar is not None and self._grammar.is_done

    def allowed(self) -> NDArray[np.bool_] | None:
        parser, form = self._parser, self._form
        is_new_call = parser.state is State.CALL and parser.held_at != self._call_start
        if is_new_call and (head := form.before_arguments.match(parser.held)):
            self._call_start, written = parser.held_at, parser.held[head.end() :]
            self._matcher = self._tools.matcher(head["name"], written, form.holds_name)
        if self._matcher is not None:
            return allowed_by(self._matcher, self._vocabulary)
        return self._grammar.allowed() if self._grammar else None

    def put(self, token: int) -> None:
        if self._matcher is not None:
            if not self._matcher.consume_token(token) or self._matcher.is_accepting():
                self._matcher = None
        elif self._grammar is not None:
            self._grammar.put(token)
