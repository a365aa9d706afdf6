"""Replacing attributes for a while."""

from collections.abc import Iterable
from typing import Any

Patch = tuple[object, str, object]
"""An object, the name of its attribute, and the stand-in."""

_ABSENT = object()


class Patches:
    """Written straight to `__dict__`, so hundreds cost microseconds and leave no trace."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = [(vars(target), name, stand_in) for target, name, stand_in in patches]
        self._originals: list[object] = [_ABSENT] * len(self._patches)

    def apply(self) -> None:
        for at, (attributes, name, stand_in) in enumerate(self._patches):
            if (original := attributes.get(name, _ABSENT)) is not stand_in:
                self._originals[at], attributes[name] = original, stand_in
            elif isinstance(stand_in, str):  # An equal text may be the object's own.
                self._originals[at] = original

    def revert(self) -> None:
        """Safe to repeat, or to call after an `apply` that was interrupted."""
        for (attributes, name, stand_in), original in zip(
            self._patches, self._originals, strict=True
        ):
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
