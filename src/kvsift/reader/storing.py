"""Turns a user's options into a store, and says when it is used."""

import os
from typing import NamedTuple

from kvsift.engine.sampling_params import CheckMode, require_check
from kvsift.errors import KvsiftError
from kvsift.eviction.options import parse_store_limit
from kvsift.store.store import Store

StoreLike = str | os.PathLike[str] | bool | None


class StoreSettings(NamedTuple):
    store: Store
    is_asked_for: bool
    """Whether every prompt uses the store. Otherwise only those that are sure to gain by it do."""
    check: CheckMode | None
    """The check of an answer whose options name none."""

    @classmethod
    def of(
        cls, store: StoreLike = None, limit: int | str | None = None, check: CheckMode | None = None
    ) -> "StoreSettings":
        require_check(check)
        limit = None if limit is None else parse_store_limit("store_limit", limit)
        if store is None or isinstance(store, bool):
            return cls(Store(None, 0 if store is False else limit), bool(store), check)
        if not isinstance(store, str | os.PathLike):
            raise KvsiftError(f"store must be a folder, True or False, not {store!r}.")
        return cls(Store(store, limit), True, check)
