"""Turns a request's messages and tools into the chat template's arguments."""

import json
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.io.texts import common_length
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.serve.messages import AllowedChoice, ChatMessage, Conversation, NamedChoice, Tool
from kvsift.text.chat_template import Message, template_arguments, thinking_switches
from kvsift.text.prompts import Prompts

_PLACEHOLDER = {"type": "function", "function": {"name": "_", "description": "", "parameters": {}}}
_INSTRUCTION_TOKENS = 64  # A template may reword this many other tokens when it is given tools.


def chat_prompts(request: Conversation, prompts: Prompts) -> Prompts:
    """Returns `prompts` with the request's tools, reasoning effort and template arguments."""
    tokenizer, kwargs = prompts.tokenizer, dict[str, Any]()
    if (effort := request.reasoning_effort) is not None:
        kwargs = dict.fromkeys(thinking_switches(tokenizer), effort != "none")
        kwargs["reasoning_effort"] = effort
    # If one function is named, all are still shown, so that the prompt is the same as for "auto".
    shown = (
        request.tools if isinstance(request.tool_choice, NamedChoice) else callable_tools(request)
    )
    if shown:
        kwargs["tools"] = [tool.model_dump(exclude_none=True) for tool in shown]
    if request.continue_final_message:
        prompts = prompts.continuing()
    return prompts.given(template_arguments(tokenizer, None, kwargs | request.chat_template_kwargs))


def messages_of(request: Conversation) -> list[Message]:
    return list(map(_message, request.messages))


def callable_tools(request: Conversation) -> list[Tool]:
    """Returns the tools that `tool_choice` lets the model call."""
    choice = request.tool_choice
    if isinstance(choice, str):
        return [] if choice == "none" else request.tools
    chosen = choice.allowed_tools.tools if isinstance(choice, AllowedChoice) else [choice]
    names = {tool.function.name for tool in chosen}
    if missing := names - {tool.function.name for tool in request.tools}:
        raise KvsiftError(f"tool_choice asks for {min(missing)}, which is not among the tools.")
    return [tool for tool in request.tools if tool.function.name in names]


def required_tools(request: Conversation) -> list[Tool]:
    """Returns the tools of which the model must call one. It is empty if no call is required."""
    choice = request.tool_choice
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
    if mode in ("none", "auto"):
        return []
    if not (tools := callable_tools(request)):
        raise KvsiftError("tool_choice asks for a tool that is not among the tools.")
    return tools


def tool_span(prompts: Prompts, messages: list[Message], ids: list[int]) -> range:
    """Returns the positions in `ids` of the tools' definitions and the template's instructions."""
    if not prompts.arguments.get("tools"):
        return range(0)

    def changed_by(tools: list[Any] | None) -> tuple[range, int]:
        other = prompts.given({"tools": tools}).conversation(messages)
        start = common_length(ids, other)
        stop = len(ids) - common_length(ids[start:][::-1], other[start:][::-1])
        return range(start, stop), len(ids) - len(other)

    try:
        span, added = changed_by(None)
    except KvsiftError:  # This template refuses calls in the history unless it has tools.
        return changed_by([_PLACEHOLDER])[0]
    if len(span) <= added + _INSTRUCTION_TOKENS:
        return span
    # The prompt differs in several places, with users' text between them.
    tools, first = changed_by([_PLACEHOLDER])[0], range(span.start, span.start + added)
    return range(first.start, max(first.stop, tools.stop)) if tools.start in first else tools


def _message(source: ChatMessage) -> Message:
    message = source.model_dump(exclude_none=True, exclude={"tool_calls"})
    message["role"] = "system" if source.role == "developer" else source.role
    message["content"] = BLANK_LINE.join(part.text for part in source.content)
    if source.tool_calls:
        message["tool_calls"] = [
            call.model_dump(exclude_none=True)
            | {
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _arguments(call.function.arguments),
                },
            }
            for call in source.tool_calls
        ]
    return message


def _arguments(text: str) -> Any:
    """Parses a call's arguments, which clients send as JSON text and templates take as a value."""
    try:
        return json.loads(text or "{}")
    except (RecursionError, ValueError):
        raise KvsiftError(f"A tool call's arguments are not JSON: {text[:60]!r}") from None
