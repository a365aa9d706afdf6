"""Finding what to repeat in a prompt that another program has formatted."""

import re
import uuid

from kvsift.io.texts import Markup, common_length
from kvsift.text.prompts import Content, Prompts, Turn


def turn_within(prompts: Prompts, ids: list[int]) -> Turn | None:
    """The user's last message, or with no chat template all but the last line. None if blank."""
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
    mark = uuid.uuid4().hex
    asked = {"role": "user", "content": mark}
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}]
    first, _, closing = prompts.render([asked]).partition(mark)
    later = prompts.render([*earlier, asked]).partition(mark)[0]
    header = first[len(first) - common_length(first[::-1], later[::-1]) :]
    if not (header.strip() and closing.strip()):
        return None
    before, closed, ending = whole.rpartition(closing)
    opening, opened, text = before.rpartition(header)
    return (opening + opened, text, closed + ending) if opened else None


def _without_last_line(whole: str) -> tuple[str, str, str]:
    """That line is where an answer starts, as in `Answer:`."""
    last = re.search(r"\n[^\n]+\n?\Z", whole)
    return ("", whole[: last.start()], last[0]) if last else ("", whole, "")
