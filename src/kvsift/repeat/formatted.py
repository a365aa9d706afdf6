"""Finds the text to repeat in a prompt that another program has formatted."""

import re
import uuid

from kvsift.io.texts import Markup, common_length
from kvsift.text.prompts import Content, Prompts, Turn


def turn_within(prompts: Prompts, ids: list[int]) -> Turn | None:
    """Returns the last user message, or else all but the last line. None if that is blank."""
    whole = prompts.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    opening, text, ending = _last_message(prompts, whole) or _without_last_line(whole)
    if not prompts.words_of(Markup(text)).strip():
        return None

    def encode(content: Content) -> list[int]:
        parts = content if isinstance(content, tuple) else (content,)
        return prompts.plain((Markup(opening), *parts, Markup(ending)))

    return Turn(Markup(text), encode)


def _last_message(prompts: Prompts, whole: str) -> tuple[str, str, str] | None:
    if not prompts.templated:
        return None
    placeholder = uuid.uuid4().hex
    message = {"role": "user", "content": placeholder}
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}]
    first, _, closing = prompts.render([message]).partition(placeholder)
    later = prompts.render([*earlier, message]).partition(placeholder)[0]
    header = first[len(first) - common_length(first[::-1], later[::-1]) :]
    if not (header.strip() and closing.strip()):
        return None
    before, closed, ending = whole.rpartition(closing)
    opening, opened, text = before.rpartition(header)
    return (opening + opened, text, closed + ending) if opened else None


def _without_last_line(whole: str) -> tuple[str, str, str]:
    """Splits off the last line, which is where an answer starts, as in `Answer:`."""
    last = re.search(r"\n[^\n]+\n?\Z", whole)
    return ("", whole[: last.start()], last[0]) if last else ("", whole, "")
