"""Text as users give it."""

from kvsift.errors import KvsiftError


class Markup(str):
    """Text whose template markers are meant as markers."""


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
