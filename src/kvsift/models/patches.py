"""Attributes that stand in for an object's own for a while."""

from collections.abc import Iterable
from typing import Any

_ABSENT = object()


class Patches:
    """Written straight to `__dict__`, so hundreds cost microseconds and leave no trace."""

    def __init__(self, patches: Iterable[tuple[object, str, object]]) -> None:
        self._patches = [
            (vars(target), name, stand_in, vars(target).get(name, _ABSENT))
            for target, name, stand_in in patches
        ]

    def apply(self) -> None:
        for attributes, name, stand_in, _ in self._patches:
            attributes[name] = stand_in

    def revert(self) -> None:
        """Safe to repeat, or to call after an `apply` that was interrupted."""
        for attributes, name, stand_in, original in self._patches:
            if attributes.get(name) is not stand_in:
                continue
            if original is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = original

    def __enter__(self) -> None:
        try:
            self.apply()
        except BaseException:
            self.revert()
            raise

    def __exit__(self, *_: Any) -> None:
        self.revert()
