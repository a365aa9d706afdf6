"""Turns a logged request into an example. It may be in any API that the server speaks."""

import json
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import text
from kvsift.io.texts import require_text
from kvsift.protocol.anthropic import MessagesRequest
from kvsift.protocol.bodies import Json, without_nulls
from kvsift.protocol.conversation import Conversation
from kvsift.protocol.errors import ApiError
from kvsift.protocol.responses import ResponsesRequest
from kvsift.protocol.translated import TranslatedRequest
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.text.prompts import last_user_turn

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


class RefusedRequestError(KvsiftError):
    """The server would refuse this request, as it does one with an image."""


def request_in(row: Json) -> Json | None:
    """Returns a row's request: the row itself, or its body, as in the vendors' batch files."""
    bodies = (row, row.get("body"), row.get("request"), row.get("params"))
    return next((body for body in bodies if isinstance(body, dict) and _is_a_request(body)), None)


def request_example(request: Json, url: Any, where: str) -> Example:
    """Takes the route that the row names, if any, since other routes have an `input` too."""
    if "messages" not in request and isinstance(url, str) and "responses" not in url:
        raise RefusedRequestError(f"{where}: {url:.60} is not a route that generates text.")
    try:
        return _example(_as_chat(request), where)
    except ApiError as error:
        raise RefusedRequestError(f"{where}: {error}") from error


def _is_a_request(body: Json) -> bool:
    # A text called `input` may be a table's column, so it needs another field of a request too.
    has_other_fields = not body.keys().isdisjoint(("model", "instructions", "tools"))
    given = body.get("input")
    return "messages" in body or isinstance(given, list) or (bool(given) and has_other_fields)


def _as_chat(request: Json) -> Json:
    if "messages" in request and not _is_anthropic_request(request):
        return request
    kind = MessagesRequest if "messages" in request else ResponsesRequest
    fields = {name: request.get(name) for name in (*_FIELDS[kind], *_SHARED_FIELDS)}
    return kind.parse_values(fields).chat_fields()


def _is_anthropic_request(request: Json) -> bool:
    """Returns whether a request with `messages` has anything that only Anthropic's API has."""
    blocks = (b for m in _objects(request["messages"]) for b in _objects(m.get("content")))
    return (
        request.get("system") is not None
        or isinstance(request.get("thinking"), dict)
        or any("input_schema" in tool for tool in _objects(request.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _example(chat: Json, where: str) -> Example:
    if (messages := _objects(chat["messages"])) != chat["messages"]:
        raise KvsiftError(f"{where}: the messages are not a list of objects.")
    messages = [m | {"role": str(m.get("role")).strip().lower()} for m in messages]
    if unknown := {m["role"] for m in messages} - {*_ROLES, "tool", "function"}:
        raise KvsiftError(f"{where} has a message whose role is {min(unknown)!r}.")
    while messages and messages[-1]["role"] == "assistant":  # Drop the logged answer.
        messages.pop()
    has_calls = any(m["role"] not in _ROLES or m.get("tool_calls") for m in messages)
    has_options = any(map(chat.get, ("tools", "reasoning_effort", "chat_template_kwargs")))
    if has_calls or has_options or (len(messages) > 1 and messages[-1]["role"] != "user"):
        return _served_example(chat | {"messages": list(map(_as_sent, messages))}, where)
    history = [(_ROLES[message["role"]], _text_of(message, where)) for message in messages]
    if not (history and history[-1][0] == "user" and history[-1][1].strip()):
        raise KvsiftError(f"{where} does not end in a message of the user's.")
    context, gap, question = history.pop()[1].rpartition(BLANK_LINE)
    return Example(context=context + gap, question=question, history=tuple(history), origin=where)


def _as_sent(message: Json) -> Json:
    """Turns a call's arguments and a tool's result back into text, if the log has parsed them."""

    def as_text(value: Any) -> Any:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value

    for call in _objects(message.get("tool_calls")):
        if isinstance(function := call.get("function"), dict) and "arguments" in function:
            function["arguments"] = as_text(function["arguments"])
    return message | {"content": as_text(message.get("content"))}


def _served_example(chat: Json, where: str) -> Example:
    """Returns an example whose prompt is built as the server builds it."""
    request = Conversation.parse_values(without_nulls({n: chat.get(n) for n in _CHAT_FIELDS}))
    try:
        tools, messages = request.callable_tools(), request.for_template()
        require_text("user's message", messages[last_user_turn(messages)]["content"])
    except KvsiftError as error:
        raise RefusedRequestError(f"{where}: {error}") from error
    context, gap, question = messages[-1]["content"].rpartition(BLANK_LINE)
    # As in the server, a prompt with tools has no document that could be cut by itself.
    document = "" if tools or messages[-1]["role"] != "user" else context + gap
    return Example(context=document, question=question, logged_request=request, origin=where)


def _text_of(message: Json, where: str) -> str:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise RefusedRequestError(f"{where}: A message has a part that is not text.")
    return BLANK_LINE.join(text(part["text"]) for part in parts)
