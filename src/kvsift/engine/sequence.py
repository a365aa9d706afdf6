"""One prompt and its answer so far: the tokens, their cache, and the policy that evicts from it."""

import copy
from abc import ABC, abstractmethod
from collections import abc
from typing import NamedTuple, Self

from kvsift.cache.paged import PagedKV
from kvsift.cache.snapshot import Past, Snapshot, state_bytes
from kvsift.cache.transfer import Tokens
from kvsift.eviction.policy import Policy
from kvsift.io.texts import common_length
from kvsift.paged.live_state import LiveState

FIRST_ROOM, MOST_GROWTH = 64, 256
"""Free slots in each head: after a prefill, and added at once. Between the two, room doubles."""


class Usage(NamedTuple):
    """What a sequence holds, without the free slots of its blocks."""

    tokens: int
    kept_tokens: int
    cache_bytes: int
    full_cache_bytes: int
    held_bytes: int
    """Before a late cut, this is more than `cache_bytes`, which is what that cut will leave."""
    state_bytes: int = 0


class Sequence(ABC):
    is_wide = False
    """Whether it holds more than its budget, until a late cut."""
    is_narrowed = False
    """Whether a late cut has kept only what one answer needs. No later turn continues it."""

    @property
    @abstractmethod
    def ids(self) -> list[int]: ...

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """All that it takes, free slots and recurrent state included."""

    def shared_with(self, ids: list[int]) -> int:
        """How many of `ids` it can supply."""
        return 0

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
        self.state = snapshot.state
        """Of the recurrent layers, after the last prefill."""
        self.live: LiveState | None = None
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

    @property
    def nbytes(self) -> int:
        return self.kv.block_bytes + self.state_bytes

    @property
    def state_bytes(self) -> int:
        return state_bytes(self.state) * (1 if self.live is None else 2)

    @property
    def is_uncut(self) -> bool:
        """Whether every head holds every token."""
        return all((table.kept == table.position).all() for table in self.kv.tables)

    @property
    def current_state(self) -> LiveState | None:
        return self.live if self.live and self.live.length == self.length else None

    def expect(self, answer_tokens: int) -> None:
        """Notes the most tokens that will be decoded. 0 means that this is unknown."""
        self.longest = self.length + answer_tokens if answer_tokens else None

    def append(self, step: Tokens, row: int) -> None:
        """Count the token that a step wrote. Until then, the step can be run again."""
        self._decoded[self.length] = step, row
        self.kv.length += 1

    def fork(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update(kv=self.kv.fork(), _decoded=dict(self._decoded))
        twin.live = self.live and self.live.detached()
        return twin

    def end_at(self, length: int) -> None:
        self.kv.truncate(length)
        self._ids, self.longest = self.ids[:length], None
        self.live = self.current_state and self.current_state.detached()

    def become(self, other: "PagedSequence") -> None:
        """Take over the state of a sequence that was prefilled to replace this one."""
        vars(self).update(
            vars(other), longest=self.longest, is_narrowed=self.is_narrowed or self.is_wide
        )

    def past(self, length: int | None = None) -> Past:
        """As it was after `length` tokens, which may not lie before the last prefill.

        With recurrent layers it may cover fewer, and the rest must be prefilled again.
        """
        kv, state = self.kv, self.state
        length = self._wound_back(self.length if length is None else length)
        if length > kv.prefilled and self.live:
            state = self.live.read()
        layers = (kv.gather(layer, length) for layer in range(kv.layer_count))
        marks = self.shift, self.replayed, self.pinned
        return Past(self.ids[:length], kv.prefilled, layers, *marks, state)

    def snapshot(self) -> Snapshot:
        past = self.past()
        layers = [layer.compact() for layer in past.layers]
        return Snapshot(
            past.ids, past.prefilled, layers, past.shift, past.replayed, state=past.state
        )

    def shared_with(self, ids: list[int]) -> int:
        """None of them, if they differ within what was evicted from."""
        shared = common_length(self.ids, ids)
        return 0 if shared < self.kv.prefilled or self.is_narrowed else self._wound_back(shared)

    def _wound_back(self, length: int) -> int:
        is_known = not self.state or (self.live is not None and self.live.length == length)
        return length if is_known else self.kv.prefilled


def longest_parent(
    parents: abc.Sequence[PagedSequence], ids: list[int]
) -> tuple[PagedSequence | None, int]:
    """Returns the parent that supplies the most of `ids`, if any does, and how many.

    The last of `ids` is left out, since it must pass through the model for its logits.
    """
    shared = [parent.shared_with(ids[:-1]) for parent in parents]
    return (parents[shared.index(max(shared))], max(shared)) if any(shared) else (None, 0)


def longest_past(parents: list[PagedSequence], ids: list[int]) -> Past | None:
    parent, shared = longest_parent(parents, ids)
    return None if parent is None else parent.past(shared)
