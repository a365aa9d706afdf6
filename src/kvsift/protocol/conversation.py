"""The schemas of a chat request's messages, tools and `tool_choice`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator
from pydantic_core import from_json

from kvsift.errors import KvsiftError
from kvsift.protocol.bodies import Items, Json, Name, Strict, unsupported, without_nulls
from kvsift.protocol.errors import ApiError
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.text.chat_template import Message, template_arguments, thinking_switches
from kvsift.text.prompts import Prompts

MAX_TOOLS = 1024
ONLY_TEXT = "This server reads only text."

ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class _FunctionsOnly(Strict):
    """Refuses a tool, call or tool choice whose type is not `function`, and names that type."""

    _field: ClassVar[str] = "tools"

    type: Literal["function"] = "function"

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_types(cls, values: Any) -> Any:
        if isinstance(values, dict) and (kind := values.get("type")) not in (None, "function"):
            raise unsupported(f"A tool of type {kind!s:.40}", cls._field, "Use a function.")
        return values


class Part(Strict):
    type: Literal["text"]
    text: str


class CalledFunction(Strict):
    name: Name
    arguments: str = ""


class Call(_FunctionsOnly):
    _field = "messages"

    id: Name | None = None
    function: CalledFunction


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] = Field([])
    name: Name | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Call] = Field([])
    tool_call_id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _as_parts(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        values = without_nulls(message)
        if "function_call" in values:
            raise unsupported("function_call", "messages", "Use tool_calls.")
        if values.get("role") == "function":
            raise unsupported("The role function", "messages", "Use the role tool.")
        if "audio" in values:
            raise unsupported("audio", "messages")
        content = values.get("content", [])
        if isinstance(content, str):
            content = [{"type": "text", "text": content}] if content else []
        if isinstance(content, list):
            # To a chat template, a refusal is what the assistant said.
            if refusal := values.get("refusal"):
                content = [*content, {"type": "refusal", "refusal": refusal}]
            values["content"] = list(map(_as_text_part, content))
        return {"reasoning_content": values.get("reasoning")} | values

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = BLANK_LINE.join(part.text for part in self.content)
        for call in self.tool_calls:
            entry = call.model_dump(exclude_none=True)
            entry["function"]["arguments"] = _arguments(call.function.arguments)
            message.setdefault("tool_calls", []).append(entry)
        return message


def _arguments(text: str) -> Any:
    """Parses a call's arguments, which clients send as JSON text and templates take as a value."""
    try:
        return from_json(text or "{}")  # This also refuses deep nesting and half a surrogate pair.
    except ValueError:
        raise KvsiftError(f"A tool call's arguments are not JSON: {text[:60]!r}") from None


def _as_text_part(part: Any) -> Any:
    if not isinstance(part, dict) or (kind := part.get("type")) in (None, "text"):
        return part
    if kind != "refusal":
        what = f"A part of type {kind!s:.40}"
        raise unsupported(what, "messages", ONLY_TEXT)
    return {"type": "text", "text": part.get("refusal")}


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = Field(None, exclude=True)
    """The server enforces this, and the model is not shown it."""


class Tool(_FunctionsOnly):
    function: Function


class NamedChoice(Tool):
    _field = "tool_choice"


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: Items[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(Strict):
    allowed_tools: AllowedTools


def _kind_of_choice(choice: Any) -> str:
    if not isinstance(choice, dict):
        return "mode"
    return "allowed" if choice.get("type") == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedChoice, Tag("named")]
    | Annotated[AllowedChoice, Tag("allowed")],
    Discriminator(_kind_of_choice),
]


class Conversation(Strict):
    messages: Items[ChatMessage] = Field(min_length=1)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    reasoning_effort: Name | None = None
    chat_template_kwargs: Json = Field({})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _require_an_open_turn(self) -> Self:
        if not self.continue_final_message:
            if self.add_generation_prompt is False:
                what = "add_generation_prompt: false without continue_final_message"
                raise unsupported(what, "add_generation_prompt")
            return self
        last = self.messages[-1] if self.messages else None
        if self.add_generation_prompt or not last or last.role != "assistant" or last.tool_calls:
            message = (
                "continue_final_message needs a last message that is the assistant's and has no "
                "tool_calls, and no add_generation_prompt."
            )
            raise ApiError(400, message, param="continue_final_message")
        return self

    def for_template(self) -> list[Message]:
        return [message.for_template() for message in self.messages]

    def prompts(self, prompts: Prompts) -> Prompts:
        """Returns `prompts` with this request's tools, reasoning effort and template arguments."""
        tokenizer, kwargs = prompts.tokenizer, dict[str, Any]()
        if (effort := self.reasoning_effort) is not None:
            kwargs = dict.fromkeys(thinking_switches(tokenizer), effort != "none")
            kwargs["reasoning_effort"] = effort
        # If one function is named, all are still shown, so that the prompt is the same as for auto.
        names_one = isinstance(self.tool_choice, NamedChoice)
        if shown := self.tools if names_one else self.callable_tools():
            kwargs["tools"] = [tool.model_dump(exclude_none=True) for tool in shown]
        if self.continue_final_message:
            prompts = prompts.continuing()
        kwargs |= self.chat_template_kwargs
        return prompts.with_arguments(template_arguments(tokenizer, None, kwargs))

    def callable_tools(self) -> list[Tool]:
        """Returns the tools that `tool_choice` lets the model call."""
        choice = self.tool_choice
        if isinstance(choice, str):
            return [] if choice == "none" else self.tools
        chosen = choice.allowed_tools.tools if isinstance(choice, AllowedChoice) else [choice]
        names = {tool.function.name for tool in chosen}
        if missing := names - {tool.function.name for tool in self.tools}:
            raise KvsiftError(f"tool_choice asks for {min(missing)}, which is not among the tools.")
        return [tool for tool in self.tools if tool.function.name in names]

    def required_tools(self) -> list[Tool]:
        """Returns the tools of which the model must call one, or [] if no call is required."""
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
        if mode in ("none", "auto"):
            return []
        if not (tools := self.callable_tools()):
            raise KvsiftError("tool_choice asks for a tool that is not among the tools.")
        return tools
