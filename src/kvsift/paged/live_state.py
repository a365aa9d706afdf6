"""The state of a sequence's recurrent layers while it decodes.

A step writes over it in place, so it cannot be wound back. Where it is not at the sequence's
end, as after a failed step, the engine makes it again from the state at the last prefill.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from kvsift.cache.snapshot import RecurrentState
from kvsift.models.pass_through import PassThrough


class LiveState(NamedTuple):
    read: Callable[[], RecurrentState]
    length: int
    """The tokens that it has seen."""
    batch: PassThrough | None = None
    place: tuple[int, int] = (0, 1)
    """Its row in `batch`, and that batch's rows."""

    @classmethod
    def of_rows(cls, batch: PassThrough, lengths: list[int]) -> list["LiveState"]:
        return [
            cls(partial(batch.state_of, row), length, batch, (row, len(lengths)))
            for row, length in enumerate(lengths)
        ]

    def detached(self) -> "LiveState":
        """A copy, which neither follows its batch nor keeps it alive."""
        state = {name: own.clone() for name, own in self.read().items()}
        return LiveState(lambda: state, self.length)


def unchanged_batch(rows: Sequence[LiveState | None]) -> PassThrough | None:
    """The cache that holds just these, in this order, if one does."""
    batch = None if rows[0] is None else rows[0].batch
    is_whole = all(
        own and own.batch is batch and own.place == (at, len(rows)) for at, own in enumerate(rows)
    )
    return batch if is_whole else None
