"""Checks and compares texts and lists of token ids."""

from collections.abc import Sequence

from kvsift.errors import KvsiftError


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the longest common prefix."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class Markup(str):
    """Text whose special tokens, such as a chat template's, are tokenized as special tokens."""


def require_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise KvsiftError(f"The {what} must be a str, not {type(text).__name__}.")
    if not text.strip():
        raise KvsiftError(f"The {what} is empty.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise KvsiftError(f"The {what} is not valid Unicode, at character {error.start}.") from None
    return text
