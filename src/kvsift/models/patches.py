"""Temporary replacements for objects' attributes."""

from collections.abc import Iterable
from typing import Any

Patch = tuple[object, str, object]
"""A patch is an object, the name of its attribute, and the replacement."""

_ABSENT = object()


class Patches:
    """Applies and reverts patches. It writes straight to `__dict__`, so hundreds cost little."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = [(vars(target), name, replacement) for target, name, replacement in patches]
        self._originals: list[object] = [_ABSENT] * len(self._patches)

    def apply(self) -> None:
        for index, (attributes, name, replacement) in enumerate(self._patches):
            if (original := attributes.get(name, _ABSENT)) is not replacement:
                self._originals[index], attributes[name] = original, replacement
            elif isinstance(replacement, str):  # Strings are interned, so this may be the original.
                self._originals[index] = original

    def revert(self) -> None:
        """Restores the originals. It is safe to repeat, and after an interrupted `apply`."""
        for (attributes, name, replacement), original in zip(
            self._patches, self._originals, strict=True
        ):
            if attributes.get(name) is not replacement:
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
