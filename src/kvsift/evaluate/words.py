"""Comparing two texts by what they say: their words, signs and symbols, but not punctuation."""

import regex

from kvsift.repeat.selection import WORD

NUMBER = regex.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")

MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2010\u2011\u2013\ufe63\uff0d", "-"))
"""Models write a minus as any of these dashes."""

# A dash that directly follows one of these is a hyphen, a range or a subtraction.
_OPERAND = r"[[\w)\]%°-]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
_SIGN = regex.compile(rf"(?V1)(?<!{_OPERAND})-(?P<currency>\p{{Sc}}?)(?=\w)")
_BARE_FRACTION = regex.compile(r"(?<![\w.])\.(?=\d)")
_TERM = regex.compile(
    "(?V1)"
    + "|".join(
        (
            # A sign belongs to its number, and the end of C++ or C# belongs to the name.
            rf"\u2212?(?:{WORD.pattern.removeprefix('(?V1)')})(?:(?<=\p{{L}})(?:\+\+|[+#](?!\w)))?",
            r"[[\p{S}\p{No}%\u2030&@/\\]--`]",
            # These are operators here, and elsewhere only punctuation or Markdown.
            r"!(?==)|(?<=\d)\*+(?=\d)|(?<=\w )\*+(?= \w)",
        )
    )
)


def terms(text: str) -> list[str]:
    """Returns the words, numbers and symbols of `text`, in lower case."""
    plain = _BARE_FRACTION.sub("0.", text.translate(MINUS_SIGNS)).casefold()
    plain = NUMBER.sub(lambda number: number[0].replace(",", ""), plain)
    plain = regex.sub(r"['\u2019-]", " ", _SIGN.sub("\\g<currency>\u2212", plain))
    return _TERM.findall(plain) or text.split()


def same_words(one: str, other: str) -> bool:
    return terms(one) == terms(other)


def holds_words(text: str, part: str) -> bool:
    return f" {' '.join(terms(part))} " in f" {' '.join(terms(text))} "
