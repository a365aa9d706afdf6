"""Defines `KvsiftError`, the base of kvsift's exceptions, and the checks that raise it."""

import difflib
import importlib.util
import math
from collections.abc import Collection


class KvsiftError(Exception):
    """Raised for bad input, or for what kvsift cannot do. The message names the cause."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    listed = f"Choose from: {', '.join(choices)}." if choices else "There are none."
    raise KvsiftError(f"Unknown {what} {value!r}. {hint}{listed}")


def require_count(what: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise KvsiftError(f"{what} must be a whole number of at least {minimum}, not {value!r}.")


def require_number(
    what: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Requires a finite number in [low, high], or in (low, high] with `above`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not (math.isfinite(value) and low <= value <= high)
        or (above and value == low)
    ):
        lower = f"above {low:g}" if above else f"of at least {low:g}"
        upper = f" and at most {high:g}" if high < math.inf else ""
        raise KvsiftError(f"{what} must be a number {lower}{upper}, not {value!r}.")


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_extra(feature: str, extra: str, *modules: str) -> None:
    if not all(map(installed, modules)):
        raise KvsiftError(
            f"{feature} needs the {extra!r} extra. Install it with: pip install {' '.join(modules)}"
        )
