"""The schema of a request to OpenAI's Responses API, and its translation to a chat request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from kvsift.protocol.bodies import IGNORED, Items, Json, Name, unsupported
from kvsift.protocol.conversation import MAX_TOOLS, ONLY_TEXT, ToolName
from kvsift.protocol.requests import MAX_LOGPROBS
from kvsift.protocol.translated import (
    FunctionTool,
    Item,
    TranslatedRequest,
    call_message,
    joined,
    only_types,
    text_as_one_part,
    text_message,
)
from kvsift.repeat.connectors import BLANK_LINE

_STATELESS = "This server keeps no responses, so send the whole conversation as input."
_LOGPROBS = "message.output_text.logprobs"


class Text(Item):
    text: str


def _refusal_as_text(part: Any) -> Any:
    """To a chat template, a refusal is what the assistant said."""
    is_a_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"text": part.get("refusal")} if is_a_refusal else part


_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
Part = Annotated[
    Text,
    BeforeValidator(_refusal_as_text),
    only_types("A part", "input", _TEXT_TYPES, ONLY_TEXT),
]
Content = Annotated[Items[Part], text_as_one_part("input_text")]


class Message(Item):
    _unsupported: ClassVar[Json] = {"tool_calls": []}  # In this API a call is an item of its own.

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def for_chat(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return text_message(role, (part.text for part in self.content))


class Reasoning(Item):
    type: Literal["reasoning"]
    content: Items[Text] = Field([])
    summary: Items[Text] = Field([])

    def for_chat(self) -> Json:
        thought = BLANK_LINE.join(part.text for part in self.content or self.summary)
        return {"role": "assistant", "reasoning_content": thought}


class FunctionCall(Item):
    _unsupported: ClassVar[Json] = {"namespace": ""}

    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str

    def for_chat(self) -> Json:
        return call_message(self.call_id, self.name, self.arguments)


class FunctionCallOutput(Item):
    _unsupported: ClassVar[Json] = {"namespace": ""}

    type: Literal["function_call_output"]
    call_id: Name | None = None
    name: Name | None = None
    output: Content

    def for_chat(self) -> Json:
        texts = (part.text for part in self.output)
        return text_message("tool", texts, tool_call_id=self.call_id, name=self.name)


def _refuse_a_reference(item: Any) -> Any:
    if isinstance(item, dict) and "id" in item:
        kind = item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "item_reference":
            raise unsupported("item_reference", "input", _STATELESS)
    return item


_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
InputItem = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput,
    Discriminator("type"),
    only_types("An item", "input", _ITEM_TYPES, default="message"),
    BeforeValidator(_refuse_a_reference),
]


class Tool(FunctionTool):
    parameters: Json | None = None

    def for_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude_none=True)}


Function = Annotated[Tool, only_types("A tool", "tools", ["function"], "Use a function.")]


class NamedChoice(Item):
    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedChoice(Item):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Annotated[NamedChoice, only_types("A tool", "tool_choice", ["function"])]]

    def for_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.for_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("mode")]
    | Annotated[NamedChoice | AllowedChoice, Discriminator("type"), Tag("tools")],
    Discriminator(lambda choice: "mode" if isinstance(choice, str) else "tools"),
    only_types("A tool_choice", "tool_choice", ("function", "allowed_tools")),
]


class ReasoningOptions(Item):
    _unsupported: ClassVar[Json] = {"experimental": {}, "mode": "standard"}

    effort: Name | None = None


class Format(Item):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")

    def for_chat(self) -> Json:
        schema = None if self.definition is None else {"schema": self.definition}
        return {"type": self.type, "json_schema": schema}


class TextOptions(Item):
    format: Format = Format(type="text", schema=None)


class CacheOptions(Item):
    prewarm: bool = False


class ResponsesRequest(TranslatedRequest):
    # `truncation` and `context_management` are ignored, since no prompt is ever shortened here.
    _ignored = IGNORED | {
        "access_programs",
        "background_options",
        "client_metadata",
        "context_management",
        "image",
        "max_tool_calls",
        "personality",
        "storage_routing",
        "stream_options",
        "truncation",
    }
    _unsupported: ClassVar[Json] = {"background": False, "moderation": None, "prompt": None}

    input: Items[InputItem] = Field(min_length=1)
    instructions: str | None = None
    tools: Items[Function] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: Items[Name] = Field([])
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: Json = Field({})
    prompt_cache_options: CacheOptions = CacheOptions()

    @classmethod
    def _normalized(cls, values: Json) -> Json:
        for name in ("previous_response_id", "conversation"):
            if name in values:
                raise unsupported(name, name, _STATELESS)
        if isinstance(values.get("input"), str):
            values["input"] = [{"role": "user", "content": values["input"]}]
        return super()._normalized(values)

    @property
    def only_prefills(self) -> bool:
        return self.prompt_cache_options.prewarm

    def chat_fields(self) -> Json:
        system = [text_message("system", [self.instructions])] if self.instructions else []
        choice = self.tool_choice
        return {
            "messages": joined([*system, *(item.for_chat() for item in self.input)]),
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.for_chat(),
            "logprobs": _LOGPROBS in self.include,
            "top_logprobs": self.top_logprobs,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
