"""Keeps the tools' definitions in a prompt's cache, on top of its budget."""

import dataclasses
from fractions import Fraction
from typing import Any

from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.io.texts import common_prefix
from kvsift.text.chat_template import Message
from kvsift.text.prompts import Prompts

_PLACEHOLDER = {"type": "function", "function": {"name": "_", "description": "", "parameters": {}}}
_INSTRUCTION_TOKENS = 64  # A template may reword this many other tokens when it is given tools.


def tool_span(prompts: Prompts, messages: list[Message], ids: list[int]) -> range:
    """Returns the positions in `ids` of the tools' definitions and the template's instructions."""
    if not prompts.arguments.get("tools"):
        return range(0)

    def changed_by(tools: list[Any] | None) -> tuple[range, int]:
        other = prompts.with_arguments({"tools": tools}).conversation(messages)
        start = common_prefix(ids, other)
        stop = len(ids) - common_prefix(ids[start:][::-1], other[start:][::-1])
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


def with_tools_kept(prompt: Prompt, plain: list[int], tools: range) -> Prompt:
    """Marks the tools to be kept. `tools` lies in `plain`, the prompt without any repetition."""
    if not tools:
        return prompt
    if tools.stop > common_prefix(prompt.ids, plain):  # The tools follow a repetition.
        added = len(prompt.ids) - len(plain)
        tools = range(tools.start + added, tools.stop + added)
    marks = dataclasses.replace(prompt.marks, keep=(tools, *prompt.marks.keep))
    return dataclasses.replace(prompt, marks=marks)


def with_room_for_tools(policy: Policy, tools: range, tokens: int, token_bytes: int) -> Policy:
    """Adds the tools to the budget of a prompt that has `tokens` tokens."""
    budget = policy.budget
    per_token = {"tokens": 1, "bytes": token_bytes}.get(budget.unit, Fraction(1, tokens))
    budget = dataclasses.replace(budget, amount=budget.amount + len(tools) * per_token)
    return dataclasses.replace(policy, budget=budget)
