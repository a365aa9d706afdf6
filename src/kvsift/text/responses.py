"""Detects from a model's templates how it delimits reasoning, answers and tool calls."""

import contextlib
from functools import cached_property
from typing import Any, NamedTuple

import regex

from kvsift.text.call_forms import KNOWN_FORMS, CallForm, DeclaredForm, Ending, ToolCall, pattern
from kvsift.text.tool_schemas import Json, ToolSchema

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_KNOWN_FIELDS: dict[str, Json] = {
    "<think>": {"reasoning": {"open": "<think>", "close": "</think>"}},
    "[THINK]": {"reasoning": {"open": "[THINK]", "close": "[/THINK]"}},
    "<|channel>": {"reasoning": {"open": "<|channel>thought", "close": "<channel|>"}},
    "<|channel|>": {
        "reasoning": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "open_pattern": r"<\|channel\|>(final|commentary)[^=]*?<\|message\|>",
            "close": "<|end|>",
        },
    },
}
"""Maps a chat template's tag to the fields that it implies in transformers' response template."""

_SAMPLE_QUESTION, _SAMPLE_NAME, _SAMPLE_ARGUMENTS = "Which berth?", "berth", {"ship": "Petrel"}
_SAMPLE_SCHEMA = {
    "type": "object",
    "properties": {"ship": {"type": "string", "description": "Its name."}},
    "required": ["ship"],
}


class Region(NamedTuple):
    """The delimiters around the reasoning or the answer."""

    opening: regex.Pattern | None
    closing: regex.Pattern | None

    @classmethod
    def of(cls, field: Json) -> "Region":
        sources = _regex_of(field, "open"), _regex_of(field, "close")
        return cls(*(pattern(source) if source else None for source in sources))


class ResponseFormat:
    """A model's delimiters. Its chat template takes precedence over its response template."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._chat_template = tokenizer, str(tokenizer.chat_template)
        self._declared = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
        tag = next((tag for tag in _KNOWN_FIELDS if tag in self._chat_template), None)
        declared_text = str(self._declared).replace("\\", "")
        fields = self._declared if tag is None or tag in declared_text else _KNOWN_FIELDS[tag]
        reasoning = next((fields[name] for name in _REASONING_FIELDS if name in fields), None)
        self.reasoning = None if reasoning is None else Region.of(reasoning)
        self.answer = Region.of(fields.get("content", {}))

    @classmethod
    def of(cls, tokenizer: Any) -> "ResponseFormat | None":
        """Returns the model's format, or None if its whole output is the answer."""
        format = cls(tokenizer)
        return format if format.reasoning or any(format.answer) or format.calls else None

    @cached_property
    def calls(self) -> CallForm | None:
        """The tool call format that parses a sample call as the chat template renders it.

        Several formats share their outer tags, so tags identify a format only if the template
        renders no call inside them.
        """
        sample, field = self._rendered_sample(), self._declared.get("tool_calls", {})
        opening = _regex_of(field, "open")
        declared = DeclaredForm(opening, _regex_of(field, "close"), field) if opening else None
        if form := next((form for form, _ in KNOWN_FORMS if _round_trips(form, sample)), None):
            return form
        if declared and declared.opening.search(sample):
            return declared
        for form, tags in KNOWN_FORMS:
            if tags and tags[0] not in sample and all(m in self._chat_template for m in tags):
                return form
        return None if sample else declared

    @cached_property
    def delimiters(self) -> dict[int, str]:
        """The added tokens that a parser looks for, and which decoding must therefore not skip."""
        patterns = [*(self.reasoning or ()), *self.answer]
        spelling = " ".join(
            [*map(_literal_text, patterns), self.calls.spelling if self.calls else ""]
        )
        added = self._tokenizer.added_tokens_decoder.items()
        return {id: token.content for id, token in added if token.content in spelling}

    @cached_property
    def markers(self) -> dict[int, str]:
        """The special tokens, which decoding skips but a call's arguments may hold."""
        added = self._tokenizer.added_tokens_decoder.items()
        return {id: token.content for id, token in added if token.special}

    def first_tokens(self, of_a_thought: bool, of_a_call: bool) -> list[int]:
        """Returns the tokens that can open reasoning or a tool call in place of the answer."""
        if self.answer.opening:
            return []
        openings = [
            self.reasoning.opening if of_a_thought and self.reasoning else None,
            self.calls.opening if of_a_call and self.calls else None,
        ]
        matches = (
            [(spelling.index(text), id) for id, text in self.delimiters.items() if text in spelling]
            for spelling in map(_literal_text, openings)
        )
        return [min(places)[1] for places in matches if places]

    def _rendered_sample(self) -> str:
        """Returns an assistant's turn with one call, or "" if the chat template renders none."""
        function = {"name": _SAMPLE_NAME, "description": "Finds it.", "parameters": _SAMPLE_SCHEMA}
        call = {"name": _SAMPLE_NAME, "arguments": _SAMPLE_ARGUMENTS}
        calls = [{"id": "123456789", "type": "function", "function": call}]
        messages = [
            {"role": "user", "content": _SAMPLE_QUESTION},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        if "tool_calls" not in self._chat_template:
            return ""
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=[{"type": "function", "function": function}], tokenize=False
            )
        except Exception:  # A template can raise any exception.
            return ""
        turn = text.rpartition(_SAMPLE_QUESTION)[2]
        return turn if _SAMPLE_ARGUMENTS["ship"] in turn else ""


def _round_trips(form: CallForm, sample: str) -> bool:
    schemas = {_SAMPLE_NAME: ToolSchema(_SAMPLE_SCHEMA)}
    for opened in form.opening.finditer(sample):
        with contextlib.suppress(ValueError):
            parsed = form.read(sample[opened.start() :], schemas, Ending.END_OF_TURN)
            if parsed and parsed.calls == [ToolCall.of(_SAMPLE_NAME, _SAMPLE_ARGUMENTS)]:
                return True
    return False


def _regex_of(field: Json, delimiter: str) -> str | None:
    """Returns a field's `open` or `close` as a regular expression."""
    literals = field.get(delimiter, [])
    longest_first = sorted([literals] if isinstance(literals, str) else literals, key=len)[::-1]
    return field.get(f"{delimiter}_pattern") or "|".join(map(regex.escape, longest_first)) or None


def _literal_text(delimiter: regex.Pattern | None) -> str:
    return delimiter.pattern.replace("\\", "") if delimiter else ""
