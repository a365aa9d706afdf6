"""The interface to where a store's entries lie. An entry is a run of bytes with a name."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor


class Draft(ABC):
    """An entry that is being written. No look-up finds it until it is published."""

    data: Tensor
    """A uint8 view of the whole entry, which shows each write. It keeps the bytes alive."""

    @abstractmethod
    def write(self, offset: int, content: memoryview) -> None: ...

    def publish(self, name: str) -> None:  # noqa: B027
        """Gives the finished entry its name, in one step."""


class MemoryDraft(Draft):
    """Holds an entry that a request needs and the disk did not take."""

    def __init__(self, size: int) -> None:
        self.data = torch.empty(size, dtype=torch.uint8, device="cpu")

    def write(self, offset: int, content: memoryview) -> None:
        self.data.numpy().data[offset : offset + len(content)] = content


class Medium(ABC):
    """Any method of a medium, or of its drafts, may raise `OSError`."""

    @abstractmethod
    def open(self, name: str) -> Tensor | None:
        """Maps an entry as uint8, or returns None if there is none. It is not checked."""

    @abstractmethod
    def touch(self, names: list[str]) -> None:
        """Marks these entries as used. Of these, the last will be dropped first."""

    @abstractmethod
    def drafts(self, size: int, count: int, keep: Collection[str]) -> list[Draft]:
        """Returns up to `count` drafts. To make room it drops old entries, but none in `keep`."""

    @abstractmethod
    def capacity(self) -> int:
        """Returns the most bytes that it may hold at present."""

    @abstractmethod
    def used_bytes(self) -> int: ...
