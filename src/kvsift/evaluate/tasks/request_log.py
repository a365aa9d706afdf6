"""Turns a logged request into an example. It may be in any API that the server speaks."""

from typing import Any

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import text
from kvsift.protocol.anthropic import MessagesRequest
from kvsift.protocol.bodies import Json, unsupported
from kvsift.protocol.conversation import Conversation
from kvsift.protocol.errors import ApiError
from kvsift.protocol.responses import ResponsesRequest
from kvsift.protocol.translated import TranslatedRequest
from kvsift.repeat.connectors import BLANK_LINE

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Only the fields that shape the prompt are read, since a log adds others of its own.
_SHARED_FIELDS = ("tools", "tool_choice", "chat_template_kwargs")
_CHAT_FIELDS = ("messages", "reasoning_effort", *_SHARED_FIELDS)
_FIELDS: dict[type[TranslatedRequest], tuple[str, ...]] = {
    ResponsesRequest: (
        "input",
        "instructions",
        "reasoning",
        "previous_response_id",
        "conversation",
    ),
    MessagesRequest: ("messages", "system", "thinking", "output_config"),
}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")


class UnsupportedRequestError(KvsiftError):
    """A request is well formed, but the server would refuse it, as it does one with an image."""


def request_in(row: Json) -> Json | None:
    """Returns a row's request: the row itself, or its body, as in the vendors' batch files."""
    bodies = (row, row.get("body"), row.get("request"), row.get("params"))
    return next((body for body in bodies if isinstance(body, dict) and _is_a_request(body)), None)


def request_example(request: Json, where: str) -> Example:
    try:
        return _example(_as_chat(request), where)
    except (ApiError, KvsiftError) as error:
        is_unsupported = isinstance(error, ApiError) and error.code == "unsupported_parameter"
        kind = UnsupportedRequestError if is_unsupported else KvsiftError
        raise kind(f"{where}: {error}") from error


def _is_a_request(body: Json) -> bool:
    # A table may have a column called `input` too.
    has_other_fields = not body.keys().isdisjoint(("model", "instructions", "tools"))
    given = body.get("input")
    return "messages" in body or isinstance(given, list) or (bool(given) and has_other_fields)


def _as_chat(request: Json) -> Json:
    if "messages" in request and not _is_anthropics(request):
        return request
    kind = MessagesRequest if "messages" in request else ResponsesRequest
    fields = {name: request.get(name) for name in (*_FIELDS[kind], *_SHARED_FIELDS)}
    parsed = kind.parse_values(fields)
    return parsed.chat_fields() | {"chat_template_kwargs": parsed.chat_template_kwargs}


def _is_anthropics(request: Json) -> bool:
    """Returns whether a request with `messages` has anything that only Anthropic's API has."""
    blocks = (b for m in _objects(request["messages"]) for b in _objects(m.get("content")))
    return (
        request.get("system") is not None
        or any("input_schema" in tool for tool in _objects(request.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _example(chat: Json, where: str) -> Example:
    if (messages := _objects(chat["messages"])) != chat["messages"]:
        raise KvsiftError("The messages are not a list of objects.")
    messages = [m | {"role": str(m.get("role")).strip().lower()} for m in messages]
    if unknown := {m["role"] for m in messages} - {*_ROLES, "tool", "function"}:
        raise KvsiftError(f"A message's role is {min(unknown)!r}.")
    while messages and messages[-1]["role"] == "assistant":  # Drop the logged answer.
        messages.pop()
    has_calls = any(m["role"] not in _ROLES or m.get("tool_calls") for m in messages)
    if chat.get("tools") or has_calls:
        return _agent_example(chat | {"messages": messages}, where)
    history = [(_ROLES[message["role"]], _text_of(message)) for message in messages]
    if not (history and history[-1][0] == "user" and history[-1][1].strip()):
        raise KvsiftError("The request does not end in a message of the user's.")
    context, gap, question = history.pop()[1].rpartition(BLANK_LINE)
    return Example(context=context + gap, question=question, history=tuple(history), origin=where)


def _agent_example(chat: Json, where: str) -> Example:
    """Returns an example whose prompt is built as the server builds it."""
    fields = {name: chat[name] for name in _CHAT_FIELDS if chat.get(name) is not None}
    request = Conversation.parse_values(fields)
    request.callable_tools()  # This refuses a choice of a tool that is not there.
    label = request.for_template()[-1]["content"].rpartition(BLANK_LINE)[2]
    return Example(context="", question=label, request=request, origin=where)


def _text_of(message: Json) -> str:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise unsupported("A part that is not text", "messages")
    return BLANK_LINE.join(text(part["text"]) for part in parts)
