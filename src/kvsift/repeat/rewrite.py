"""Rewrites a prompt with its repetition as plain text, which any inference engine can take."""

from collections.abc import Sequence
from typing import Any, overload

from kvsift.errors import KvsiftError
from kvsift.integrations.loading import handle_of
from kvsift.repeat.methods import Method, PartRep, parse_method
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.text.prompts import Message, Prompts, Turn, last_user_turn


@overload
def rewrite(
    model: Any, tokenizer: Any, prompt: str, repeat: str | PartRep = ..., *, raw: bool = ...
) -> str: ...
@overload
def rewrite(
    model: Any, tokenizer: Any, prompt: list[Message], repeat: str | PartRep = ...
) -> list[Message]: ...
def rewrite(
    model: Any,
    tokenizer: Any,
    prompt: str | list[Message],
    repeat: str | PartRep = "partrep",
    *,
    raw: bool = False,
) -> str | list[Message]:
    """Returns the prompt with its repetition. With a gate, the model stops at the gate's layer.

    A string is a user's message or, with `raw`, a prompt that takes no chat template. In a list of
    messages, the last user message is rewritten.
    """
    repeater = Repeater(text_method(repeat), handle_of(model, Prompts(tokenizer)))
    return with_text(prompt, "".join(rewritten(repeater, prompt, raw).parts))


def text_method(repeat: str | Method) -> Method:
    method = parse_method(repeat).without_its_cut()
    if method.evicts:
        raise KvsiftError("This repetition cuts the cache, which no text can do. Use full.")
    return method


def turn_of(prompts: Prompts, prompt: str | Sequence[Message], raw: bool) -> Turn:
    if isinstance(prompt, str):
        message = {"role": "user", "content": prompt}
        return prompts.raw_turn(prompt) if raw else prompts.turn([message])
    if raw or not isinstance(prompt, list | tuple):
        raise KvsiftError("The prompt must be a text or, unless it is raw, a list of messages.")
    return prompts.turn(prompt)


def with_text(prompt: str | list[Message], text: str) -> str | list[Message]:
    if isinstance(prompt, str):
        return text
    index = last_user_turn(prompt)
    return [*prompt[:index], prompt[index] | {"content": text}, *prompt[index + 1 :]]


def rewritten(repeater: Repeater, prompt: str | list[Message], raw: bool) -> Rewritten:
    """Rewrites a prompt that will not be prefilled here, running as few layers as it can."""
    layout, activations = repeater.planner.lay_out(turn_of(repeater.prompts, prompt, raw)), None
    if (preview := repeater.preview(layout)) and preview.capture:
        activations = repeater.model.activations(preview.ids, preview.capture)
    return repeater.rewrite(layout, activations)
