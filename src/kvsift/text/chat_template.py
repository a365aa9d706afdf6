"""Renders messages with a tokenizer's chat template, and refuses if the template drops any."""

import inspect
import json
import re
import uuid
import warnings
from collections.abc import Callable, Mapping
from datetime import datetime
from itertools import groupby, product
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvsift.errors import KvsiftError, first_line

Message = dict[str, Any]
Arguments = dict[str, Any]
"""The chat template's variables, including `tools`."""

THINKING_SWITCHES = ("enable_thinking", "thinking")
_REMEDY = "To use tools, give --chat-template FILE with a template that shows them."
_NOW_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# These are options of `apply_chat_template`, not variables. One would even replace the template.
_RESERVED = {"messages", "conversations", "add_generation_prompt"} | (
    set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
    - {"tools", "documents"}
)


def template_arguments(
    tokenizer: Any, thinking: bool | None, given: Mapping[str, Any] | None
) -> Arguments:
    """Validates the user's template arguments, and adds the template's switches for `thinking`."""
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
    # The lookbehind excludes `message.thinking`, which holds an earlier turn's reasoning.
    return [n for n in THINKING_SWITCHES if re.search(rf"""(?<![\w.'"]){n}\b""", template)]


def render(
    tokenizer: Any,
    messages: list[Message],
    arguments: Arguments,
    now: datetime | None,
    continues: bool = False,
) -> str:
    """Renders the prompt for an answer. With `continues`, leaves the last message open instead."""
    if not tokenizer.chat_template:
        if arguments.get("tools") or any(message.get("tool_calls") for message in messages):
            raise KvsiftError(f"This model has no chat template, so it takes no tools. {_REMEDY}")
        endings = {"user": "\nAnswer:"}
        text = "".join(str(m["content"]) + endings.get(m["role"], "\n\n") for m in messages)
        return text.removesuffix("\n\n") if continues else text

    def apply(chat: list[Message], tools: Any) -> str:
        try:
            template = tokenizer.get_chat_template(tools=tools)
            if now is not None:
                template = _NOW_CALL.sub(lambda call: json.dumps(now.strftime(call[2])), template)
            options = {"chat_template": template, "tokenize": False}
            options |= {"add_generation_prompt": not continues, "continue_final_message": continues}
            return tokenizer.apply_chat_template(chat, **arguments | options | {"tools": tools})
        except Exception as error:  # A template can raise any exception.
            raise KvsiftError(
                f"The chat template refused these messages: {first_line(error)}"
            ) from error

    tools, errors = arguments.get("tools") or None, []
    rewrites = [lambda message: message, _with_content_parts]
    if "<tool_call>" in str(tokenizer.chat_template):
        rewrites.append(_with_calls_in_content)
    chats = [messages]
    if any(message["role"] == "system" for message in messages[1:]):
        chats.append(_with_one_system_message(messages))
    for chat, rewrite in product(chats, rewrites):
        try:
            _require_nothing_dropped(apply, rewrite, chat, tools)
            return apply(list(map(rewrite, chat)), tools)
        except KvsiftError as error:
            errors.append(error)
    raise errors[0]


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Gives each later system message to the user, for a template that has no place for it.

    Joined to the first, it would change the prompt's start, so that nothing could be recalled.
    """
    first, *later = messages
    as_users = (m | {"role": "user"} if m["role"] == "system" else m for m in later)
    chat: list[Message] = []
    for is_users, group in groupby([first, *as_users], lambda message: message["role"] == "user"):
        if is_users:  # Some templates need the roles to alternate.
            chat.append({"role": "user", "content": "\n\n".join(str(m["content"]) for m in group)})
        else:
            chat += group
    return chat


def _with_content_parts(message: Message) -> Message:
    """Wraps text content in a list of parts, the only form that some multimodal templates read."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": text}]}


def _with_calls_in_content(message: Message) -> Message:
    """Writes tool calls into the content, for a template that does not render earlier calls."""
    functions = [call["function"] for call in message.get("tool_calls") or () if "function" in call]
    calls = [json.dumps(function, ensure_ascii=False) for function in functions]
    lines = [message.get("content"), *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, lines))} if calls else message


def _require_nothing_dropped(
    apply: Callable[[list[Message], Any], str],
    rewrite: Callable[[Message], Message],
    messages: list[Message],
    tools: Any,
) -> None:
    """Checks the template with placeholders, since it may trim or quote real texts and names."""
    nonce, descriptions = uuid.uuid4().hex[:12], dict[str, str]()

    def placeholder(description: str) -> str:
        descriptions[key := f"m{nonce}n{len(descriptions)}n"] = description
        return key

    def renamed(call: Any, description: str) -> Any:
        if not (isinstance(call, dict) and "function" in call):
            return call
        return call | {"function": call["function"] | {"name": placeholder(description)}}

    def masked(message: Message) -> Message:
        message = dict(message)
        if message["role"] != "assistant" and isinstance(message.get("content"), str):
            message["content"] = placeholder(f"a {message['role']} message")
        if message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, "tool calls") for call in message["tool_calls"]]
        return rewrite(message)

    text = apply(list(map(masked, messages)), tools and [renamed(tool, "tools") for tool in tools])
    rendered = set(re.findall(rf"m{nonce}n\d+n", text))
    for key, description in descriptions.items():
        if key not in rendered:
            remedy = f" {_REMEDY}" if "tool" in description else ""
            raise KvsiftError(f"This model's chat template leaves out {description}.{remedy}")
