"""The schema of a request to Anthropic's Messages API, and its translation to a chat request."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Discriminator, Field, model_validator

from kvsift.protocol.bodies import IGNORED, Items, Json, Name, unsupported, without_nulls
from kvsift.protocol.conversation import MAX_TOOLS, ONLY_TEXT, ToolName
from kvsift.protocol.requests import Stops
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

# Claude Code opens its system prompt with this line, and changes it in every request. The model
# has no use for it, and with it no request could recall an earlier one.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_DEFAULT_EFFORT = "high"  # It is Anthropic's default too.


class Text(Item):
    type: Literal["text"]
    text: str


Texts = Annotated[
    Items[Annotated[Text, only_types("A block", "messages", ["text"], ONLY_TEXT)]],
    text_as_one_part("text"),
]


class Thinking(Item):
    """A redacted block has no `thinking`, and only Anthropic could read what it has instead."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Item):
    _unsupported: ClassVar[Json] = {"toolset_name": ""}

    type: Literal["tool_use"]
    id: Name
    name: Name
    input: Json


class ToolResult(Item):
    _unsupported: ClassVar[Json] = {"toolset_name": ""}

    type: Literal["tool_result"]
    tool_use_id: Name
    content: Texts = Field([])
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def for_chat(self) -> Json:
        if self.status == "running":
            raise unsupported("A tool_result whose status is running", "messages")
        texts = [block.text for block in self.content] or [""]
        if self.is_error or self.status == "failed":  # No chat template has a place for the flag.
            texts[0] = f"Error: {texts[0]}"
        return text_message("tool", texts, tool_call_id=self.tool_use_id)


_BLOCKS = {
    "system": {"text"},
    "user": {"text", "tool_result"},
    "assistant": {"text", "thinking", "redacted_thinking", "tool_use"},
}
Block = Annotated[
    Text | Thinking | ToolUse | ToolResult,
    Discriminator("type"),
    only_types("A block", "messages", _BLOCKS["user"] | _BLOCKS["assistant"], ONLY_TEXT),
]


class Message(Item):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Block], text_as_one_part("text")] = Field([])
    clear_at: Literal["next_user_message", "never"] = "never"
    """When a system message is no longer shown to the model."""

    @model_validator(mode="after")
    def _require_blocks_of_its_role(self) -> Self:
        if others := {block.type for block in self.content} - _BLOCKS[self.role]:
            raise unsupported(f"A {min(others)} block in a message of the {self.role}", "messages")
        return self

    def for_chat(self) -> Iterator[Json]:
        for block in self.content:
            if isinstance(block, Text):
                yield text_message(self.role, [block.text])
            elif isinstance(block, Thinking):
                yield {"role": self.role, "reasoning_content": block.thinking}
            elif isinstance(block, ToolUse):
                yield call_message(block.id, block.name, json.dumps(block.input))
            else:
                yield block.for_chat()


class Tool(FunctionTool):
    input_schema: Json
    input_examples: Items[Json] = Field([])

    def for_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"}, exclude_none=True)
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            function["description"] = f"{self.description or ''}\nExamples: {examples}".lstrip()
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


CustomTool = Annotated[Tool, only_types("A tool", "tools", ["custom"], "Use a custom tool.")]


class ToolChoice(Item):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        return "required" if self.type == "any" else self.type


class NamedChoice(Item):
    type: Literal["tool"]
    name: ToolName
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | Json:
        return {"type": "function", "function": {"name": self.name}}


class ThinkingOptions(Item):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    display: Name | None = None


class Format(Item):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputOptions(Item):
    effort: Name | None = None
    format: Format | None = None


class MessagesRequest(TranslatedRequest):
    # `context_management` is ignored: this server never shortens a prompt, but refuses a long one.
    _ignored = IGNORED | {
        "cache_control",
        "context_management",
        "billing_policy",
        "diagnostics",
        "fallback_credit_token",
        "server_timeout_minutes",
        "inference_geo",
        "speed",
    }
    _unsupported: ClassVar[Json] = {"mcp_servers": [], "fallbacks": []} | dict.fromkeys(
        ("container", "thread", "resumption", "compaction")
    )

    messages: Items[Message] = Field(min_length=1)
    system: Texts = Field([])
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = Field([])
    tools: Items[CustomTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice | NamedChoice, Discriminator("type")] = ToolChoice(
        type="auto"
    )
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()

    @property
    def only_prefills(self) -> bool:
        return self.max_tokens == 0

    def chat_fields(self) -> Json:
        system = text_message("system", (_BILLING_LINE.sub("", b.text) for b in self.system))
        turns = (turn for message in self._shown_messages() for turn in message.for_chat())
        messages = joined([*([system] if system["content"] else []), *turns])
        last, format = messages[-1] if messages else {}, self.output_config.format
        schema = format and {"type": format.type, "json_schema": {"schema": format.definition}}
        effort = (
            {} if self.thinking else without_nulls({"reasoning_effort": self.output_config.effort})
        )
        return {
            "messages": messages,
            # In this API, a last message of the assistant's is the start of the answer.
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "max_tokens": self.max_tokens or None,
            "stop": self.stop_sequences,
            "reasoning_effort": self._effort,
            "include_reasoning": not (self.thinking and self.thinking.display == "omitted"),
            "response_format": schema,
            # With no `thinking`, an effort reaches the template but does not switch thinking on.
            "chat_template_kwargs": effort | self.chat_template_kwargs,
        }

    def _shown_messages(self) -> list[Message]:
        last_user = max((n for n, m in enumerate(self.messages) if m.role == "user"), default=0)
        earlier = [m for m in self.messages[:last_user] if m.clear_at == "never"]
        return earlier + self.messages[last_user:]

    @property
    def _effort(self) -> str | None:
        if self.thinking is None:
            return None
        thinks = self.thinking.type in ("enabled", "adaptive")
        return (self.output_config.effort or _DEFAULT_EFFORT) if thinks else "none"
