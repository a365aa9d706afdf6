"""Parses options written in brackets, as in `window=64,pooling=max,connector='Again, then:'`."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

from kvsift.errors import KvsiftError, require_choice

T = TypeVar("T")

_ITEM = re.compile(r"""[^,=]*=\s*(?:"[^"]*"|'[^']*')\s*(?=,|$)|(?:\([^()]*\)|[^,])+""")


def build(
    name: str,
    make: Callable[..., T],
    text: str | None,
    more: dict[str, Any] | None = None,
    /,
    **fixed: Any,
) -> T:
    """Calls `make` with the options in `text` and `more`. Users cannot set those in `fixed`."""
    signature = inspect.signature(make)
    allowed = [option for option in signature.parameters if option not in fixed]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    items = [item.partition("=") for item in _ITEM.findall(text or "") if item.strip()]
    written = [(key.strip(), _literal(value.strip()) if eq else None) for key, eq, value in items]
    options: dict[str, Any] = {}
    for option, value in [*written, *(more or {}).items()]:
        if not takes_any:
            require_choice(f"{name} option", option, allowed)
        if value is None or option in options:
            raise KvsiftError(f"Give the {name} option {option!r} once, as {option}=VALUE.")
        options[option] = value
    try:
        signature.bind(**fixed, **options)
    except TypeError as error:
        raise KvsiftError(f"{name!r} is {error}.") from error
    return make(**fixed, **options)


def _literal(text: str) -> bool | int | float | str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)
