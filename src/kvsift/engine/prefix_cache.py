"""Caches that no request is using, kept in case a later prompt begins with one."""

from typing import NamedTuple

from kvsift.cache.manager import Store
from kvsift.cache.sequence import common_length
from kvsift.reader.plan import Plan

_MOST_ENTRIES = 256  # Each is compared with each new prompt.


class _Entry(NamedTuple):
    plan: Plan
    ids: list[int]
    store: Store
    is_document: bool


class PrefixCache:
    def __init__(self) -> None:
        self.kv_bytes = 0
        self._entries: list[_Entry] = []  # The least recently used first.

    def put(self, plan: Plan, store: Store, is_document: bool = False) -> None:
        """`store` holds one row."""
        self._entries.append(_Entry(plan, store.row(0).ids, store, is_document))
        self.kv_bytes += store.kv_bytes
        if len(self._entries) > _MOST_ENTRIES:
            self._drop_oldest()

    def find(self, plan: Plan, ids: list[int], documents: bool) -> tuple[Store, int]:
        """The store that covers most of `ids`, and how many. What a cut dropped cannot return."""
        best, covered = None, 0
        for at, entry in enumerate(self._entries):
            usable = entry.plan == plan and (documents or not entry.is_document)
            shared = common_length(entry.ids, ids) if usable else 0
            if shared >= entry.store.settled[0] and shared > covered:
                best, covered = at, shared
        if best is None:
            return Store([]), 0
        self._entries.append(self._entries.pop(best))
        return self._entries[-1].store, covered

    def shrink_to(self, kv_bytes: int) -> None:
        while self._entries and self.kv_bytes > kv_bytes:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        self.kv_bytes -= self._entries.pop(0).store.kv_bytes
