"""How a model marks its reasoning and its tool calls, as a response template of transformers."""

import json
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

REASONING, CALLS, CONTENT = "reasoning_content", "tool_calls", "content"
REASONING_FIELDS = (REASONING, "thinking", "reasoning")

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_CHANNEL = r"<\|channel\|>"
_FIELDS: list[tuple[str, str, dict[str, Any]]] = [
    ("<think>", REASONING, {"open": "<think>", "close": "</think>"}),
    ("[THINK]", REASONING, {"open": "[THINK]", "close": "[/THINK]"}),
    ("<|channel>", REASONING, {"open": "<|channel>thought", "close": "<channel|>"}),
    ("<|channel|>", REASONING, {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}),
    (
        "<|channel|>",
        CONTENT,
        {"open_pattern": _CHANNEL + r"(final|commentary)[^=]*?<\|message\|>", "close": "<|end|>"},
    ),
    (
        "<|channel|>",
        CALLS,
        {
            "open_pattern": rf"({_CHANNEL}\w+)? to=functions\.(?P<name>[\w-]+).*?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": _NAMED_CALL,
        },
    ),
    (
        "<function=",
        CALLS,
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[\w-]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "transform": _NAMED_CALL,
        },
    ),
    (
        "<tool_call>",
        CALLS,
        {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    ),
    (
        "<|tool_call>",
        CALLS,
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w-]+)(?=\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED_CALL,
        },
    ),
    (
        "[ARGS]",
        CALLS,
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w-]+)\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED_CALL,
        },
    ),
]
"""Where a tokenizer has no response template: a mark in its chat template, and its field."""


@dataclass(frozen=True)
class ResponseFormat:
    template: dict[str, Any]
    delimiters: dict[int, str]
    """The added tokens that the template looks for."""

    @classmethod
    def of(cls, tokenizer: Any) -> "ResponseFormat | None":
        """None where a model's whole output is its answer."""
        template = getattr(tokenizer, "response_template", None) or _inferred(tokenizer)
        if template is None:
            return None
        spelled = _unescaped(json.dumps(template["fields"], ensure_ascii=False))
        added = {at: own.content for at, own in tokenizer.added_tokens_decoder.items()}
        return cls(template, {at: own for at, own in added.items() if own in spelled})

    @property
    def reads_calls(self) -> bool:
        return CALLS in self.template["fields"]

    @property
    def opens_its_answer(self) -> bool:
        """Whether an answer begins at a delimiter of its own, and not where reasoning ends."""
        return bool(self._opening(CONTENT))

    def parser(self, prefix: str, tools: Any) -> ResponseParser:
        """Without `tools`, what looks like a call is text."""
        fields = {n: own for n, own in self.template["fields"].items() if tools or n != CALLS}
        return ResponseParser(self.template | {"fields": fields}, prefix, tools=tools)

    def first_tokens(self, fields: tuple[str, ...]) -> list[int]:
        """The delimiter with which each of these fields opens, where that is a token."""
        found = (
            [(text.index(own), at) for at, own in self.delimiters.items() if own in text]
            for text in map(self._opening, fields)
        )
        return [min(places)[1] for places in found if places]

    def _opening(self, field: str) -> str:
        own = self.template["fields"].get(field, {})
        return _unescaped(str(own.get("open") or own.get("open_pattern") or ""))


def _inferred(tokenizer: Any) -> dict[str, Any] | None:
    fields: dict[str, Any] = {}
    for mark, name, field in _FIELDS:
        if mark in str(tokenizer.chat_template):
            fields.setdefault(name, field | {"repeats": True})
    return {"start_anchor_pattern": r"\A", "fields": {CONTENT: {}} | fields} if fields else None


def _unescaped(patterns: str) -> str:
    return patterns.replace("\\", "")
