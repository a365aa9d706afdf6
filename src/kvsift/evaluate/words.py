"""Compares texts by their words, signs and symbols, ignoring case and punctuation."""

import regex

from kvsift.repeat.picker import WORD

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
    normalised = _BARE_FRACTION.sub("0.", text.translate(MINUS_SIGNS)).casefold()
    normalised = NUMBER.sub(lambda number: number[0].replace(",", ""), normalised)
    normalised = regex.sub(r"['\u2019-]", " ", _SIGN.sub("\\g<currency>\u2212", normalised))
    return _TERM.findall(normalised) or text.split()


def same_words(one: str, other: str) -> bool:
    return terms(one) == terms(other)


def holds_words(text: str, part: str) -> bool:
    return f" {' '.join(terms(part))} " in f" {' '.join(terms(text))} "
