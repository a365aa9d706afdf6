"""Loads a scorer, a refinement or a selector that the user wrote, from the text that names it."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from typing import Any

from kvsift.errors import KvsiftError, first_line
from kvsift.io.option_text import build

KINDS = ("scorer", "refinement", "selector")


def installed(kind: str) -> dict[str, str]:
    """Maps the short names that installed packages give to code of this kind to import paths."""
    points = entry_points(group=f"kvsift.{kind}s")
    return {point.name: f"{point.module}:{point.attr or ''}" for point in points}


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def imported(kind: str, name: str) -> object:
    """Returns what a short name or an import path names. This runs the module's code."""
    try:
        return pkgutil.resolve_name(installed(kind).get(name, name))
    except Exception as error:  # Importing a user's module can raise anything.
        raise KvsiftError(f"Cannot load the {kind} {name!r}: {first_line(error)}") from error


def with_options(name: str, source: Any, options: str | None, arguments: int) -> Any:
    """Builds a class with its options, or binds them to a function after its first `arguments`."""
    if isinstance(source, type):
        return build(name, source, options)
    if not callable(source):
        return source  # The caller refuses this, as it would in Python.

    def bound(**keywords: Any) -> Callable[..., Any]:
        return partial(source, **keywords)

    rest = list(inspect.signature(source).parameters.values())[arguments:]
    vars(bound)["__signature__"] = inspect.Signature(rest)
    return build(name, bound, options)


def require_function(kind: str, function: Any, *arguments: str) -> None:
    try:
        inspect.signature(function).bind(*arguments)
        is_function = not isinstance(function, type)
    except (TypeError, ValueError):
        is_function = False
    if not is_function:
        raise KvsiftError(
            f"{name_of(function)} is not a {kind}: give a function of ({', '.join(arguments)})."
        )


def unbound(function: Any) -> Any:
    """Returns the function without the options that were bound to it."""
    return function.func if isinstance(function, partial) else function


def name_of(function: Any) -> str:
    return getattr(unbound(function), "__name__", type(function).__name__)


def declared(function: Any, attribute: str) -> tuple[Any, ...]:
    """Returns what a function declares in an attribute, such as `needs`."""
    values = getattr(function, attribute, getattr(unbound(function), attribute, ()))
    if not isinstance(values, tuple | list | range):
        raise KvsiftError(f"{name_of(function)}.{attribute} must be a tuple, not {values!r}.")
    return tuple(values)
