"""Sequences that no request is using, kept in case a later prompt begins with one."""

from typing import NamedTuple

from kvsift.engine.sequence import Sequence

_MOST_ENTRIES = 256  # Each is compared with each new prompt.


class _Entry(NamedTuple):
    settings: object
    sequence: Sequence
    is_document: bool


class PrefixCache:
    def __init__(self) -> None:
        self.kv_bytes = 0
        self._entries: list[_Entry] = []  # The least recently used first.

    def put(self, settings: object, sequence: Sequence, is_document: bool = False) -> None:
        """It is found again only under equal `settings`."""
        self._entries.append(_Entry(settings, sequence, is_document))
        self.kv_bytes += sequence.nbytes
        if len(self._entries) > _MOST_ENTRIES:
            self.drop_oldest()

    def find(self, settings: object, ids: list[int], documents: bool) -> tuple[list[Sequence], int]:
        """The sequence that covers most of `ids`, if any, and how many."""
        covered = [
            entry.sequence.shared_with(ids)
            if entry.settings == settings and (documents or not entry.is_document)
            else 0
            for entry in self._entries
        ]
        if not any(covered):
            return [], 0
        self._entries.append(self._entries.pop(covered.index(max(covered))))
        return [self._entries[-1].sequence], max(covered)

    def shrink_to(self, kv_bytes: int) -> None:
        while self.kv_bytes > kv_bytes and self.drop_oldest():
            pass

    def drop_oldest(self) -> bool:
        if not self._entries:
            return False
        self.kv_bytes -= self._entries.pop(0).sequence.nbytes
        return True
