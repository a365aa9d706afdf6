"""The base of the requests in other APIs, each of which is answered as a chat request."""

from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from kvsift.protocol.bodies import Items, Json, Strict, unsupported, without_nulls
from kvsift.protocol.conversation import ToolName
from kvsift.protocol.requests import ChatRequest, SharedOptions
from kvsift.repeat.connectors import BLANK_LINE


class Item(Strict):
    """An object within a request. A null is taken for a missing field."""

    _unsupported: ClassVar[Json] = {}
    """Fields that are refused by name, unless they have the value given here."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = without_nulls(values)
        for name, harmless in cls._unsupported.items():
            if values.get(name, harmless) != harmless:
                raise unsupported(name, name)
        return values


class FunctionTool(Item):
    name: ToolName
    description: str | None = None
    strict: bool | None = None
    allowed_callers: Items[str] = Field(["direct"], exclude=True)

    @model_validator(mode="after")
    def _require_a_direct_caller(self) -> Self:
        if "direct" not in self.allowed_callers:
            raise unsupported("allowed_callers without direct", "tools")
        return self


def only_types(
    what: str, field: str, types: Collection[str], advice: str = "", default: str | None = None
) -> BeforeValidator:
    """Returns a validator that refuses an object of any other `type`, and names that type.

    An object that has no type is given `default`.
    """

    def check(value: Any) -> Any:
        if not isinstance(value, dict) or (kind := value.get("type") or default) is None:
            return value
        if not (isinstance(kind, str) and kind in types):
            raise unsupported(f"{what} of type {kind!s:.40}", field, advice)
        return value | {"type": kind}

    return BeforeValidator(check)


def text_as_one_part(kind: str) -> BeforeValidator:
    """Returns a validator that turns a plain text into a list of one part of this type."""
    return BeforeValidator(
        lambda value: [{"type": kind, "text": value}] if isinstance(value, str) else value
    )


def text_message(role: str, texts: Iterable[str], **fields: Any) -> Json:
    return {"role": role, "content": [{"type": "text", "text": t} for t in texts if t], **fields}


def call_message(call_id: str, name: str, arguments: str) -> Json:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def joined(messages: Iterable[Json]) -> list[Json]:
    """Joins neighbouring messages of one role, since a chat template takes a turn as one message.

    Each tool's result stays a message of its own.
    """
    turns: list[Json] = []
    for role, neighbours in groupby(messages, lambda message: message["role"]):
        group = list(neighbours)
        if role == "tool":
            turns += group
            continue
        thoughts = [m["reasoning_content"] for m in group if m.get("reasoning_content")]
        turn = {
            "role": role,
            "content": [part for m in group for part in m.get("content", ())],
            "tool_calls": [call for m in group for call in m.get("tool_calls", ())],
            "reasoning_content": BLANK_LINE.join(thoughts) or None,
        }
        turns.append(turn)
    return turns


class TranslatedRequest(SharedOptions):
    chat_template_kwargs: Json = Field({})

    def as_chat(self) -> ChatRequest:
        shared = self.model_dump(include=set(SharedOptions.model_fields))
        request = ChatRequest.parse_values(shared | self.chat_fields())
        # Chat completions have no way to ask for a prefill alone, though the server can do that.
        return request.model_copy(update={"max_tokens": 0}) if self.only_prefills else request

    def chat_fields(self) -> Json:
        """Returns the fields that the chat API names or shapes differently, in that API's form."""
        raise NotImplementedError

    @property
    def only_prefills(self) -> bool:
        """Whether the client wants its prompt cached, and no answer."""
        raise NotImplementedError
