"""Rendering messages by a tokenizer's chat template, with nothing dropped in silence."""

import inspect
import json
import re
import uuid
import warnings
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvsift.errors import KvsiftError, first_line

Message = dict[str, Any]
Arguments = dict[str, Any]
"""The template's variables, `tools` among them."""

THINKING_SWITCHES = ("enable_thinking", "thinking")
_REMEDY = "To use tools, start the server with --chat-template FILE and a template that shows them."
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# These steer transformers and not the template. One of them would replace the template itself.
_RESERVED = {"messages", "conversations", "add_generation_prompt"} | (
    set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
    - {"tools", "documents"}
)


def template_arguments(
    tokenizer: Any, thinking: bool | None, given: Mapping[str, Any] | None
) -> Arguments:
    arguments = dict(given or {})
    if reserved := _RESERVED.intersection(arguments):
        raise KvsiftError(f"{min(reserved)!r} is not an argument that a chat template can take.")
    if thinking is None:
        return arguments
    if not isinstance(thinking, bool):
        raise KvsiftError(f"thinking must be True or False, not {thinking!r}.")
    switches = thinking_switches(tokenizer)
    if not switches:
        warnings.warn("This model's chat template has no switch for thinking.", stacklevel=3)
    return dict.fromkeys(switches, thinking) | arguments


def thinking_switches(tokenizer: Any) -> list[str]:
    template = str(tokenizer.chat_template)
    # Not `message.thinking`, which holds an earlier turn's reasoning.
    return [n for n in THINKING_SWITCHES if re.search(rf"""(?<![\w.'"]){n}\b""", template)]


def render(
    tokenizer: Any,
    messages: list[Message],
    arguments: Arguments,
    now: datetime | None,
    continues: bool = False,
) -> str:
    """Renders up to where an answer begins or, if it `continues` the last message, to its end."""
    if not tokenizer.chat_template:
        if arguments.get("tools") or any(message.get("tool_calls") for message in messages):
            raise KvsiftError(f"This model has no chat template, so it takes no tools. {_REMEDY}")
        endings = {"user": "\nAnswer:"}
        text = "".join(str(m["content"]) + endings.get(m["role"], "\n\n") for m in messages)
        return text.removesuffix("\n\n") if continues else text

    def apply(own: list[Message], tools: Any) -> str:
        try:
            template = tokenizer.get_chat_template(tools=tools)
            if now is not None:
                template = _CLOCK.sub(lambda call: json.dumps(now.strftime(call[2])), template)
            options = {"chat_template": template, "tokenize": False}
            options |= {"add_generation_prompt": not continues, "continue_final_message": continues}
            return tokenizer.apply_chat_template(own, **arguments | options | {"tools": tools})
        except Exception as error:  # A template is a program, and raises what it likes.
            raise KvsiftError(
                f"The chat template refused these messages: {first_line(error)}"
            ) from error

    tools, errors = arguments.get("tools") or None, []
    forms = [_as_given, _in_parts]
    if "<tool_call>" in str(tokenizer.chat_template):
        forms.append(_with_calls_written_out)
    for form in forms:
        try:
            _require_nothing_dropped(apply, form, messages, tools)
            return apply(list(map(form, messages)), tools)
        except KvsiftError as error:
            errors.append(error)
    raise errors[0]


def _as_given(message: Message) -> Message:
    return message


def _in_parts(message: Message) -> Message:
    """Some multimodal templates read only a list of parts."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _with_calls_written_out(message: Message) -> Message:
    """For a template that asks for calls in `<tool_call>` tags, but renders no earlier ones."""
    calls = [json.dumps(own["function"], ensure_ascii=False) for own in _calls_of(message)]
    lines = [message.get("content"), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, lines))} if calls else message


def _calls_of(message: Message) -> list[dict[str, Any]]:
    return [own for own in message.get("tool_calls") or () if "function" in own]


def _require_nothing_dropped(
    apply: Callable[[list[Message], Any], str],
    form: Callable[[Message], Message],
    messages: list[Message],
    tools: Any,
) -> None:
    """Renders a mark in place of each text and name, since a template may trim or quote those."""
    stem, meanings = uuid.uuid4().hex[:12], dict[str, str]()

    def mark(meaning: str) -> str:
        meanings[own := f"m{stem}n{len(meanings)}n"] = meaning
        return own

    def renamed(call: Any, meaning: str) -> Any:
        if not (isinstance(call, dict) and "function" in call):
            return call
        return call | {"function": call["function"] | {"name": mark(meaning)}}

    def marked(message: Message) -> Message:
        own = dict(message)
        if own["role"] != "assistant" and isinstance(own.get("content"), str):
            own["content"] = mark(f"a {own['role']} message")
        if own.get("tool_calls"):
            own["tool_calls"] = [renamed(call, "tool calls") for call in own["tool_calls"]]
        return form(own)

    text = apply(list(map(marked, messages)), tools and [renamed(own, "tools") for own in tools])
    found = set(re.findall(rf"m{stem}n\d+n", text))
    for own, meaning in meanings.items():
        if own not in found:
            remedy = f" {_REMEDY}" if "tool" in meaning else ""
            raise KvsiftError(f"This model's chat template leaves out {meaning}.{remedy}")
