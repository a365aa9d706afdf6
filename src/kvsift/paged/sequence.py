"""A sequence of the paged engine: its tokens, its blocks, and when it is next cut."""

import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

from kvsift.cache.paged import PagedKV
from kvsift.cache.snapshot import RecurrentState, Snapshot, state_bytes
from kvsift.cache.transfer import Tokens
from kvsift.engine.sequence import Sequence
from kvsift.eviction.schedule import CutSchedule
from kvsift.io.texts import common_prefix
from kvsift.models.pass_through import PassThrough

FIRST_ROOM, _MOST_GROWTH = 64, 256
"""A head's free slots after a prefill, and the most added at once. Growth doubles up to that."""


class LiveState(NamedTuple):
    """The state of a sequence's recurrent layers while it decodes.

    A step overwrites it in place, so it cannot be rolled back. If it is not at the sequence's end,
    as after a failed step, the engine recomputes it from the state at the last prefill.
    """

    read: Callable[[], RecurrentState]
    length: int
    """How many tokens the state has seen."""
    batch: PassThrough | None = None
    place: tuple[int, int] = (0, 1)
    """The sequence's row in `batch`, and the batch size."""

    def detached(self) -> "LiveState":
        """Returns a copy that neither changes with its batch nor keeps that batch alive."""
        state = {name: tensor.clone() for name, tensor in self.read().items()}
        return LiveState(lambda: state, self.length)


def unchanged_batch(rows: list[LiveState | None]) -> PassThrough | None:
    """Returns the batch that holds exactly these states in this order, if there is one."""
    batch = None if rows[0] is None else rows[0].batch
    is_whole = all(
        row and row.batch is batch and row.place == (n, len(rows)) for n, row in enumerate(rows)
    )
    return batch if is_whole else None


class PagedSequence(Sequence):
    kv: PagedKV
    """The engine sets this, once the snapshot's layers are in blocks."""

    def __init__(self, snapshot: Snapshot, schedule: CutSchedule, answer_tokens: int) -> None:
        self.schedule, self.shift, self.replayed = schedule, snapshot.shift, snapshot.replayed
        self.pinned, self.is_wide = snapshot.pinned, snapshot.is_wide
        self.state = snapshot.state
        """The recurrent layers' state after the last prefill."""
        self.live: LiveState | None = None
        self.trims_heap = False
        """Whether its next cut hands freed memory back as it goes, as its prefill did."""
        cut = schedule.next_cut(snapshot.prefilled, self.is_wide, self.shift)
        self.next_cut = cut.length if cut else sys.maxsize
        """The length at which it is next cut."""
        self._ids = list(snapshot.ids)
        self.final_length = len(self._ids) + answer_tokens
        self._decoded: dict[int, tuple[Tokens, int]] = {}  # Maps a position to (step, row).

    @property
    def length(self) -> int:
        return self.kv.length

    @property
    def ids(self) -> list[int]:
        """The token ids. Decoded ones stay on the device until this is read."""
        if unread := [self._decoded[index] for index in range(len(self._ids), self.length)]:
            steps = Tokens.read_all([step for step, _ in unread])
            tokens = [step[row] for step, (_, row) in zip(steps, unread, strict=True)]
            self._ids = self._ids + tokens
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

    @property
    def steps_expected(self) -> int:
        """How many more tokens it will decode. If that is unknown, it is `sys.maxsize`."""
        return max(0, self.final_length - self.length) or sys.maxsize

    def kept_by_a_cut(self, length: int | None = None) -> int:
        """Returns how many tokens the next cut keeps, if it comes now or at `length`."""
        schedule, length = self.schedule, length or self.length
        if self.is_wide:
            return schedule.late_cut(self.kv.prefilled, length).kept
        return schedule.kept(length)

    def make_room(self) -> None:
        """Gives each head a slot for the next token."""
        if self.kv.length >= self.kv.writable_until:
            growth = max(FIRST_ROOM, min(self.kv.decoded, _MOST_GROWTH))
            self.kv.reserve(1, min(growth, self.steps_expected, self.next_cut - self.length))

    def append(self, step: Tokens, row: int) -> None:
        """Counts the token that a step wrote. Until then, the step can be run again."""
        self._decoded[self.length] = step, row
        self.kv.length += 1

    def fork(self) -> Self:
        fork = copy.copy(self)
        vars(fork).update(kv=self.kv.fork(), _decoded=dict(self._decoded))
        fork.live = self.live and self.live.detached()
        return fork

    def rewind(self, length: int) -> bool:
        if not self.state:
            self._ids, self.kv.length = self.ids[:length], length
        return not self.state

    def truncate(self, length: int) -> None:
        self.kv.truncate(length)
        self._ids, self.final_length = self.ids[:length], 0
        self.live = self.current_state and self.current_state.detached()

    def become(self, other: "PagedSequence") -> None:
        """Takes over the state of a sequence that was prefilled to replace this one."""
        can_be_continued = self.can_be_continued and not self.is_wide
        kept = {"can_be_continued": can_be_continued, "final_length": self.final_length}
        vars(self).update(vars(other) | kept)

    def past(self, length: int | None = None) -> Snapshot:
        """Returns the sequence as it was at `length`, which may not precede the last prefill.

        With recurrent layers it may hold fewer tokens, and the rest must be prefilled again.
        """
        kv, state = self.kv, self.state
        length = self._resumable_length(self.length if length is None else length)
        if length > kv.prefilled and self.live:
            state = self.live.read()
        past = Snapshot(self.ids[:length], kv.prefilled, [], self.shift, self.replayed, self.pinned)
        layers = (kv.gather(layer, length) for layer in range(kv.layer_count))
        return replace(past, state=state, lazy_layers=layers)

    def reusable_prefix(self, ids: list[int]) -> int:
        shared = common_prefix(self.ids, ids)
        is_usable = self.can_be_continued and shared >= self.kv.prefilled
        return self._resumable_length(shared) if is_usable else 0

    def _resumable_length(self, length: int) -> int:
        """Returns `length`, or the last prefill's length if the recurrent state is elsewhere."""
        has_state = not self.state or (self.live is not None and self.live.length == length)
        return length if has_state else self.kv.prefilled
