"""A sequence is a prompt and its answer so far, with their cache. `Stats` says what it holds."""

from abc import ABC, abstractmethod
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a cache holds now. The tuples have an entry for each row of the batch."""

    seen_tokens: tuple[int, ...]
    kept_tokens: tuple[float, ...]
    """Tokens per KV head, averaged over the layers."""
    cache_bytes: int
    """The bytes of the blocks that hold keys and values, free slots included."""
    position_bytes: int
    full_cache_bytes: int
    """What keys and values would take with nothing evicted and no padding."""
    state_bytes: int = 0
    """The state of recurrent and convolutional layers. It is extra, and is never evicted."""
    wide_bytes: int = 0
    """A chat's cache from before its late cut, which the next turn continues. It is extra."""
    compiled: bool
    """Whether decoding is compiled, which it is if that was asked for and is possible."""
    warmup_s: float
    """The time spent so far on compiling and on capturing CUDA graphs."""


class Usage(NamedTuple):
    """What one sequence holds, without the free slots of its blocks."""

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
    can_be_continued = True
    """A late cut clears this, since it keeps only what one answer needs."""

    @property
    @abstractmethod
    def ids(self) -> list[int]: ...

    @property
    def length(self) -> int:
        return len(self.ids)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes that it takes, free slots and recurrent state included."""

    def shared_with(self, ids: list[int]) -> int:
        """Returns how many leading tokens of `ids` this cache can supply.

        It is 0 if they diverge before the last cut.
        """
        return 0

    @abstractmethod
    def fork(self) -> Self:
        """Returns a copy that can be extended or decoded on its own."""

    def truncate(self, length: int) -> None:  # noqa: B027
        """Ends decoding. Drops any token fed past `length`, and the room kept for more."""


S = TypeVar("S", bound=Sequence)


def longest_parent(parents: abc.Sequence[S], ids: list[int]) -> tuple[S | None, int]:
    """Returns the parent that supplies the most of `ids`, if any does, and how many.

    The last of `ids` is left out, since it must pass through the model for its logits.
    """
    shared = [parent.shared_with(ids[:-1]) for parent in parents]
    return (parents[shared.index(max(shared))], max(shared)) if any(shared) else (None, 0)
