"""Parsers for the formats in which models write tool calls. None accepts an ambiguous call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import regex
from transformers.utils.chat_parsing import parse_response

from kvsift.text.tool_schemas import EXACT_JSON, Json, ToolSchema

Schemas = Mapping[str, ToolSchema]
"""The tools that may be called, by name."""


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """The arguments, serialised as a JSON object."""

    @classmethod
    def of(cls, name: str, arguments: Json) -> "ToolCall":
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        text.encode()  # This raises a ValueError for a lone surrogate, which cannot be sent.
        return cls(name, text)


class Ending(Enum):
    """Says whether more text follows, and if not, why generation ended."""

    MORE = auto()
    END_OF_TURN = auto()
    CUT_SHORT = auto()


class Parsed(NamedTuple):
    calls: list[ToolCall]
    length: int
    """How many characters of the text the calls cover."""


def pattern(source: str) -> regex.Pattern:
    return regex.compile(source, regex.DOTALL)


class CallForm(ABC):
    """One model family's format for tool calls."""

    def __init__(self, opening: str, *delimiters: str) -> None:
        self.opening = pattern(opening)
        self.spelling = " ".join([opening, *delimiters]).replace("\\", "")
        """All of the format's delimiters in one string, to search for added tokens."""

    @abstractmethod
    def read(self, text: str, schemas: Schemas, ending: Ending) -> Parsed | None:
        """Reads the call that `text` begins with.

        Returns None while it is incomplete. Raises a ValueError if it is malformed or ambiguous,
        or names a tool that is not among `schemas`.
        """

    def _match_opening(self, text: str) -> regex.Match:
        if not (opened := self.opening.match(text)):
            raise ValueError("The text does not begin with a call.")
        return opened


class JsonForm(CallForm):
    """A format whose arguments are JSON, where escaping lets a string hold any delimiter."""

    _NAME_FIRST = r'\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"arguments"\s*:'

    def __init__(self, opening: str, closing: str) -> None:
        super().__init__(opening, closing)
        self._closing = closing
        self.holds_name = "name" not in self.opening.groupindex
        """Whether the JSON is {"name", "arguments"}, as opposed to the arguments alone."""
        self.before_arguments = pattern(opening + self._NAME_FIRST * self.holds_name)

    def read(self, text: str, schemas: Schemas, ending: Ending) -> Parsed | None:
        opened = self._match_opening(text)
        body = text[opened.end() :].lstrip()
        try:
            value, length = EXACT_JSON.raw_decode(body)
        except json.JSONDecodeError:
            return None
        rest = body[length:].lstrip()
        if not (rest.startswith(self._closing) or self._closing.startswith(rest)):
            raise ValueError("Something other than the closing delimiter follows the call.")
        # The closing delimiter may be the EOS token, which is never decoded.
        if len(rest) < len(self._closing) and ending is not Ending.END_OF_TURN:
            return None
        function = value if self.holds_name else {"name": opened["name"], "arguments": value}
        return Parsed(
            [call_from_json(function, schemas)], len(text) - len(rest[len(self._closing) :])
        )


class UnescapedForm(CallForm):
    """A format that does not escape strings, so a value may contain the closing delimiter.

    A call therefore extends to the last closing delimiter before the next call or the end of the
    turn, and is incomplete until one of those arrives.
    """

    def __init__(self, opening: str, closing: str, *delimiters: str) -> None:
        super().__init__(opening, closing, *delimiters)
        self._closing = pattern(closing)

    def read(self, text: str, schemas: Schemas, ending: Ending) -> Parsed | None:
        opened = self._match_opening(text)
        if not (closed := self._closing.search(text, opened.end())):
            return None
        following = self.opening.search(text, closed.end())
        if not following and ending is not Ending.END_OF_TURN:
            return None
        limit = following.start() if following else len(text)
        for later in self._closing.finditer(text, closed.end()):
            if later.start() < limit:
                closed = later
        return Parsed(self._parse(opened, closed, schemas), closed.end())

    @abstractmethod
    def _parse(self, opened: regex.Match, closed: regex.Match, schemas: Schemas) -> list[ToolCall]:
        """Parses the text between an opening delimiter and a closing one."""


class TaggedForm(UnescapedForm):
    """A format with tags around each argument, where only the schema tells `3` from `"3"`."""

    def __init__(
        self, opening: str, key: str, value_tags: tuple[str, str], closing: str, padding: str = ""
    ) -> None:
        self._value_start, self._value_end = value_tags
        super().__init__(opening, rf"(?:\G|{self._value_end})\s*{closing}", key)
        self._separator, self._padding = pattern(rf"{self._value_end}\s*{key}"), padding

    def _parse(self, opened: regex.Match, closed: regex.Match, schemas: Schemas) -> list[ToolCall]:
        schema, arguments = _schema_of(opened["name"], schemas), dict[str, Any]()
        body = opened.string[opened.end() : closed.start()]
        stray, *parts = self._separator.split(self._value_end + body) if body else [""]
        if stray or (body and not closed[0].startswith(self._value_end)):
            raise ValueError("There is text outside the arguments.")
        for key, text in zip(parts[::2], parts[1::2], strict=True):
            # In each of these cases, a tag that belongs to a value may have been taken for its end.
            leaves_a_tag_open = text.rfind(self._value_start) > text.rfind(self._value_end)
            if leaves_a_tag_open or key in arguments or not schema.takes(key):
                raise ValueError(f"It is unclear where {key} begins or ends.")
            unpadded = text.removeprefix(self._padding).removesuffix(self._padding)
            arguments[key] = schema.from_text(key, unpadded)
        return [ToolCall.of(opened["name"], arguments)]


class GemmaForm(UnescapedForm):
    """Gemma's format, which is JSON with bare keys and a special token for the quotation mark."""

    _QUOTE = r'<\|"\|>'
    _NOT_JSON = pattern(
        rf"{_QUOTE}(?P<text>.*?){_QUOTE}(?=\s*[,:}}\]])"
        r'|"(?:[^"\\]|\\.)*"'
        r'|(?<=[{,]\s*)(?P<text>[^\s{}\[\],:"<][^{}\[\],:]*?)(?=\s*:)'
        r"|(?P<null>None)"
    )

    def __init__(self) -> None:
        opening = r"<\|tool_call>call:(?P<name>[^\s{<]+)(?=\{)"
        super().__init__(opening, r"(?<=\})\s*<tool_call\|>", self._QUOTE)

    def _parse(self, opened: regex.Match, closed: regex.Match, schemas: Schemas) -> list[ToolCall]:
        def as_json(match: regex.Match) -> str:
            if match["text"] is not None:
                return json.dumps(match["text"])
            return "null" if match["null"] else match[0]

        schema = _schema_of(opened["name"], schemas)
        body = opened.string[opened.end() : closed.start()]
        arguments = EXACT_JSON.decode(self._NOT_JSON.sub(as_json, body))
        if not all(map(schema.takes, arguments)):
            raise ValueError("A quotation mark inside a value may have been taken for its end.")
        return [ToolCall.of(opened["name"], schema.typed(arguments))]


class DeclaredForm(UnescapedForm):
    """A format that the tokenizer's response template describes, and transformers parses."""

    def __init__(self, opening: str, closing: str | None, field: Json) -> None:
        super().__init__(opening, closing or r"\Z", json.dumps(field, ensure_ascii=False))
        self._template = {"start_anchor_pattern": r"\A", "fields": {"calls": field}}
        self._is_tagged = field.get("content") == "xml-inline"
        self._tag = field.get("content_args", {}).get("tag_pattern")

    def read(self, text: str, schemas: Schemas, ending: Ending) -> Parsed | None:
        opened = self._match_opening(text)
        if self._is_tagged or self._closing.search(text, opened.end()):
            return super().read(text, schemas, ending)
        if ending is not Ending.END_OF_TURN:
            return None
        # The closing delimiter was the EOS token.
        return Parsed(self._parse(opened, regex.search(r"\Z", text), schemas), len(text))

    def _parse(self, opened: regex.Match, closed: regex.Match, schemas: Schemas) -> list[ToolCall]:
        body = opened.string[opened.end() : closed.start()]
        if self._closing.search(body) and closed[0]:
            raise ValueError("transformers would end the call at a delimiter inside it.")
        if self._is_tagged:
            tags = regex.finditer(self._tag, body, flags=regex.DOTALL)
            ends = [body[tag.end("value") : tag.end()].strip() for tag in tags]
            if any(end and body.count(end) > ends.count(end) for end in set(ends)):
                raise ValueError("transformers would end an argument at a tag inside it.")
        try:
            text = opened.string[: closed.end()]
            parsed = parse_response(text, self._template, prefix="")["calls"]
            while isinstance(parsed, list) and parsed and isinstance(parsed[0], list):
                parsed = parsed[0]
            calls = parsed if isinstance(parsed, list) else [parsed]
            functions = [call["function"] for call in calls]
        except (KeyError, TypeError) as error:
            raise ValueError("The response template finds no call here.") from error
        return [call_from_json(function, schemas) for function in functions]


def call_from_json(function: Any, schemas: Schemas) -> ToolCall:
    """Validates a JSON object that holds a tool's name and arguments, and returns it as a call."""
    if not isinstance(function, dict):
        raise ValueError("A call must be an object.")
    keys = function.keys() - {"name", "id", "type"}
    if keys not in (set(), {"arguments"}, {"parameters"}):
        raise ValueError("Part of the call would be left out.")
    arguments = function[keys.pop()] if keys else None
    if isinstance(arguments, str):
        arguments = EXACT_JSON.decode(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError("A call's arguments must be an object.")
    schema = _schema_of(function.get("name"), schemas)
    return ToolCall.of(function["name"], schema.typed(arguments or {}))


def _schema_of(name: Any, schemas: Schemas) -> ToolSchema:
    if not isinstance(name, str) or name not in schemas:
        raise ValueError(f"There is no tool called {name!r}.")
    return schemas[name]


def _xml(padding: str) -> TaggedForm:
    return TaggedForm(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"<parameter=([^>\n]+)>",
        ("<parameter=", "</parameter>"),
        r"</function>\s*(?:</tool_call>|\Z)",  # Models sometimes end the turn one tag early.
        padding,
    )


KNOWN_FORMS: list[tuple[CallForm, tuple[str, ...]]] = [
    (
        JsonForm(
            r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+).*?<\|message\|>", "<|call|>"
        ),
        ("<|channel|>",),
    ),
    (_xml(padding=""), ()),
    (_xml(padding="\n"), ("<tool_call>", "<function=")),
    (
        TaggedForm(
            r"<tool_call>\s*(?P<name>[^\s<]+)(?=\s*(?:<arg_key>|</tool_call>))",
            r"<arg_key>([^<]+)</arg_key>\s*<arg_value>",
            ("<arg_value>", "</arg_value>"),
            "</tool_call>",
        ),
        ("<tool_call>", "<arg_key>"),
    ),
    (JsonForm(r"<tool_call>\s*(?=\{)", "</tool_call>"), ("<tool_call>",)),
    (GemmaForm(), ("<|tool_call>",)),
    (
        JsonForm(r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", ""),
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
]
"""Each format, with the strings that identify it in a chat template that renders no calls."""
