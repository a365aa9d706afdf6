"""A sequence is a prompt and its answer so far, with their cache. `Stats` says what it holds."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Describes what a cache holds. The tuples have an entry for each row of the batch."""

    seen_tokens: tuple[int, ...]
    kept_tokens: tuple[float, ...]
    """Tokens per KV head, averaged over the layers."""
    cache_bytes: int
    """The bytes of the blocks that hold keys and values, free slots included."""
    position_bytes: int = 0
    full_cache_bytes: int
    """What keys and values would take with nothing evicted and no padding."""
    state_bytes: int = 0
    """Recurrent and convolutional layers' state, which is never evicted. Not in `cache_bytes`."""
    wide_bytes: int = 0
    """The uncut cache that a chat has in the store, on disk, for its next turn."""
    compiled: bool = False
    """Whether the decode step is compiled."""
    warmup_s: float = 0.0
    """The time spent so far on compiling and on capturing CUDA graphs."""


class Usage(NamedTuple):
    """The size of one sequence's cache, without the free slots of its blocks."""

    tokens: int
    kept_tokens: int
    cache_bytes: int
    full_cache_bytes: int
    held_bytes: int
    """The bytes held at present. Before a late cut, `cache_bytes` is what that cut will leave."""
    state_bytes: int = 0


class Sequence(ABC):
    is_wide = False
    """Whether the sequence holds more than its budget, because its late cut is still to come."""
    can_be_continued = True
    """Whether a later prompt may reuse this cache. A late cut keeps only what one answer needs."""
    final_length = 0
    """The expected length when the answer ends, prompt included. No slot is set aside past it."""

    @property
    @abstractmethod
    def ids(self) -> list[int]: ...

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes that the sequence takes, free slots and recurrent state included."""

    def reusable_prefix(self, ids: list[int]) -> int:
        """Returns how many leading tokens of `ids` this cache can supply.

        It is 0 if they diverge before the last cut.
        """
        return 0

    @abstractmethod
    def fork(self) -> Self:
        """Returns a copy that can be extended or decoded independently."""

    def rewind(self, length: int) -> bool:
        """Drops the decoded tokens past `length`, to decode others. Returns False if it cannot."""
        return False

    def truncate(self, length: int) -> None:  # noqa: B027
        """Ends decoding. Drops any token past `length`, and frees the slots reserved for more."""


S = TypeVar("S", bound=Sequence)


def longest_parent(parents: abc.Sequence[S], ids: list[int]) -> tuple[S | None, int]:
    """Returns the parent with the longest reusable prefix of `ids`, or None, and that length.

    The last of `ids` is left out, since it must pass through the model for its logits.
    """
    shared = [parent.reusable_prefix(ids[:-1]) for parent in parents]
    return (parents[shared.index(max(shared))], max(shared)) if any(shared) else (None, 0)
