"""A logged chat request as an example."""

from typing import Any

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import text
from kvsift.repeat.connectors import BLANK_LINE

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def request_in(row: dict[str, Any]) -> dict[str, Any] | None:
    """The row itself, or what it wraps, as OpenAI's batch files and many proxies do."""
    wrapped = (row, row.get("body"), row.get("request"))
    return next((own for own in wrapped if isinstance(own, dict) and "messages" in own), None)


def request_example(request: dict[str, Any], where: str) -> Example | None:
    """None for one that an example cannot hold."""
    messages = request["messages"]
    if not (isinstance(messages, list) and all(isinstance(own, dict) for own in messages)):
        raise KvsiftError(f"{where}: the messages are not a list of objects.")
    roles = [str(own.get("role")).strip().lower() for own in messages]
    if unknown := set(roles) - {*_ROLES, "tool", "function"}:
        raise KvsiftError(f"{where} has a message whose role is {min(unknown)!r}.")
    turns = [(_ROLES.get(role), _content(own)) for role, own in zip(roles, messages, strict=True)]
    history = [(role, said) for role, said in turns if role and said is not None]
    if request.get("tools") or len(history) < len(turns):
        return None
    while history and history[-1][0] == "assistant":  # The logged answer.
        history.pop()
    if not (history and history[-1][0] == "user" and history[-1][1].strip()):
        raise KvsiftError(f"{where} does not end in a message of the user's.")
    context, gap, question = history.pop()[1].rpartition(BLANK_LINE)
    return Example(context=context + gap, question=question, history=tuple(history), origin=where)


def _content(message: dict[str, Any]) -> str | None:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    is_text = all(isinstance(own, dict) and isinstance(own.get("text"), str) for own in parts)
    if message.get("tool_calls") or not is_text:
        return None
    return BLANK_LINE.join(text(own["text"]) for own in parts)
