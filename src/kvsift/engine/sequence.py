"""One prompt and its answer so far: the tokens, their cache, and the policy that evicts from it."""

import copy
from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from kvsift.cache.paged import PagedKV
from kvsift.cache.snapshot import Past, Snapshot
from kvsift.cache.transfer import Tokens
from kvsift.eviction.policy import Policy
from kvsift.io.token_ids import common_length


class Usage(NamedTuple):
    """What a sequence holds, without the free slots of its blocks."""

    tokens: int
    kept_tokens: int
    cache_bytes: int
    full_cache_bytes: int
    held_bytes: int
    """Before a late cut, this is more than `cache_bytes`, which is what that cut will leave."""


class Sequence(ABC):
    is_wide = False
    """Whether it holds more than its budget, until a late cut."""

    @property
    @abstractmethod
    def ids(self) -> list[int]: ...

    @property
    def length(self) -> int:
        return len(self.ids)

    @abstractmethod
    def fork(self) -> Self:
        """A copy that decodes on its own."""

    @abstractmethod
    def end_at(self, length: int) -> None:
        """Decoding is over. Drop any token fed past `length`, and the room kept for more."""


class PagedSequence(Sequence):
    def __init__(self, snapshot: Snapshot, kv: PagedKV, policy: Policy) -> None:
        """`kv` holds the layers of `snapshot`."""
        self.kv, self.policy = kv, policy
        self.shift, self.replayed = snapshot.shift, snapshot.replayed
        self.pinned, self.is_wide = snapshot.pinned, snapshot.is_wide
        self.is_narrowed = False
        """Whether a late cut has kept only what one answer needs. No later turn continues it."""
        self.longest: int | None = None
        """The length at which decoding will stop, if known. No room is made beyond it."""
        self._ids = list(snapshot.ids)
        self._decoded: dict[int, tuple[Tokens, int]] = {}  # By position: a step, and this row.

    @property
    def length(self) -> int:
        return self.kv.length

    @property
    def ids(self) -> list[int]:
        """Decoded tokens stay on the device until this is asked for."""
        if unread := [self._decoded[at] for at in range(len(self._ids), self.length)]:
            steps = Tokens.read_all([step for step, _ in unread])
            self._ids = self._ids + [own[row] for own, (_, row) in zip(steps, unread, strict=True)]
            self._decoded = {}
        return self._ids

    def append(self, step: Tokens, row: int) -> None:
        """Count the token that a step wrote. Until then, the step can be run again."""
        self._decoded[self.length] = step, row
        self.kv.length += 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update(kv=self.kv.fork(), _decoded=dict(self._decoded))
        return twin

    def end_at(self, length: int) -> None:
        self.kv.truncate(length)
        self._ids, self.longest = self.ids[:length], None

    def become(self, other: "PagedSequence") -> None:
        """Take over the state of a sequence that was prefilled to replace this one."""
        vars(self).update(
            vars(other), longest=self.longest, is_narrowed=self.is_narrowed or self.is_wide
        )

    def past(self, length: int | None = None) -> Past:
        """As it was after `length` tokens, which may not lie before the last prefill."""
        kv = self.kv
        layers = (kv.gather(layer, length) for layer in range(kv.layer_count))
        return Past(self.ids[:length], kv.prefilled, layers, self.shift, self.replayed, self.pinned)

    def snapshot(self) -> Snapshot:
        past = self.past()
        layers = [layer.compact() for layer in past.layers]
        return Snapshot(past.ids, past.prefilled, layers, past.shift, past.replayed)

    def shared_with(self, ids: list[int]) -> int:
        """How many of `ids` it can supply. None, if they differ within what was evicted from."""
        shared = common_length(self.ids, ids)
        return shared if shared >= self.kv.prefilled and not self.is_narrowed else 0


def longest_past(parents: list[PagedSequence], ids: list[int]) -> Past | None:
    """The last of `ids` is left out, since it must pass through the model for its logits."""
    shared = [parent.shared_with(ids[:-1]) for parent in parents]
    return parents[shared.index(max(shared))].past(max(shared)) if any(shared) else None
