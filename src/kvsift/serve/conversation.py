"""From a request's messages and tools to what the chat template is given."""

import json
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.io.texts import common_length
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.serve.messages import AllowedChoice, ChatMessage, Conversation, NamedChoice, Tool
from kvsift.text.chat_template import Message, template_arguments, thinking_switches
from kvsift.text.prompts import Prompts

_PLACEHOLDER = {"type": "function", "function": {"name": "_", "description": "", "parameters": {}}}
_INSTRUCTION_TOKENS = 64  # What else a template may word differently when it is given tools.


def prompts_for(asked: Conversation, prompts: Prompts) -> Prompts:
    tokenizer, given = prompts.tokenizer, dict[str, Any]()
    if (effort := asked.reasoning_effort) is not None:
        given = dict.fromkeys(thinking_switches(tokenizer), effort != "none")
        given["reasoning_effort"] = effort
    # A named function still comes with the rest, so that the prompt is the same as under "auto".
    shown = asked.tools if isinstance(asked.tool_choice, NamedChoice) else callable_tools(asked)
    if shown:
        given["tools"] = [tool.model_dump(exclude_none=True) for tool in shown]
    if asked.continue_final_message:
        prompts = prompts.continuing()
    return prompts.given(template_arguments(tokenizer, None, given | asked.chat_template_kwargs))


def messages_of(asked: Conversation) -> list[Message]:
    return list(map(_message, asked.messages))


def callable_tools(asked: Conversation) -> list[Tool]:
    """Returns the tools that `tool_choice` lets the model call."""
    choice = asked.tool_choice
    if isinstance(choice, str):
        return [] if choice == "none" else asked.tools
    chosen = choice.allowed_tools.tools if isinstance(choice, AllowedChoice) else [choice]
    names = {tool.function.name for tool in chosen}
    if missing := names - {tool.function.name for tool in asked.tools}:
        raise KvsiftError(f"tool_choice asks for {min(missing)}, which is not among the tools.")
    return [tool for tool in asked.tools if tool.function.name in names]


def required_tools(asked: Conversation) -> list[Tool]:
    """Returns the tools of which the model must call one. It is empty if no call is required."""
    choice = asked.tool_choice
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
    if mode in ("none", "auto"):
        return []
    if not (tools := callable_tools(asked)):
        raise KvsiftError("tool_choice asks for a tool that is not among the tools.")
    return tools


def tool_span(prompts: Prompts, messages: list[Message], ids: list[int]) -> range:
    """Where the tools' definitions lie among `ids`, with the template's words on calling them."""
    if not prompts.arguments.get("tools"):
        return range(0)

    def changed_by(tools: list[Any] | None) -> tuple[range, int]:
        other = prompts.given({"tools": tools}).conversation(messages)
        start = common_length(ids, other)
        stop = len(ids) - common_length(ids[start:][::-1], other[start:][::-1])
        return range(start, stop), len(ids) - len(other)

    try:
        span, added = changed_by(None)
    except KvsiftError:  # Without tools, it takes no calls in the history.
        return changed_by([_PLACEHOLDER])[0]
    if len(span) <= added + _INSTRUCTION_TOKENS:
        return span
    # The prompt differs in several places, with users' text between them.
    own, first = changed_by([_PLACEHOLDER])[0], range(span.start, span.start + added)
    return range(first.start, max(first.stop, own.stop)) if own.start in first else own


def _message(given: ChatMessage) -> Message:
    message = given.model_dump(exclude_none=True, exclude={"tool_calls"})
    message["role"] = "system" if given.role == "developer" else given.role
    message["content"] = BLANK_LINE.join(part.text for part in given.content)
    if given.tool_calls:
        message["tool_calls"] = [
            call.model_dump(exclude_none=True)
            | {
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _arguments(call.function.arguments),
                },
            }
            for call in given.tool_calls
        ]
    return message


def _arguments(text: str) -> Any:
    """OpenAI sends them as JSON text, and templates take them parsed."""
    try:
        return json.loads(text or "{}")
    except (RecursionError, ValueError):
        raise KvsiftError(f"A tool call's arguments are not JSON: {text[:60]!r}") from None
