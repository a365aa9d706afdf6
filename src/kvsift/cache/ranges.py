"""Ranges of integers, handled in bulk so that host time does not grow with the number of heads."""

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

NO_INTS: Ints = np.zeros(0, dtype=np.int64)


def starts_of(counts: Ints) -> Ints:
    """Returns where each range begins, if ranges of these lengths lie end to end."""
    return np.cumsum(counts) - counts


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Returns `range(start, start + count)` for each pair, concatenated."""
    return np.repeat(starts - starts_of(counts), counts) + np.arange(counts.sum())


class FreeList:
    """Keeps free ids as sorted runs, so that an allocation can be given consecutive ones."""

    def __init__(self) -> None:
        self._starts, self._stops = NO_INTS, NO_INTS

    def __len__(self) -> int:
        return int((self._stops - self._starts).sum())

    def add(self, starts: Ints, stops: Ints) -> None:
        starts, stops = np.sort(np.r_[self._starts, starts]), np.sort(np.r_[self._stops, stops])
        apart = starts[1:] != stops[:-1]
        self._starts, self._stops = starts[np.r_[True, apart]], stops[np.r_[apart, True]]

    def take_run(self, count: int) -> int | None:
        """Takes `count` consecutive ids from the lowest run that has room. Returns the first."""
        fitting = np.flatnonzero(self._stops - self._starts >= count)
        if not len(fitting):
            return None
        start = int(self._starts[fitting[0]])
        self._starts[fitting[0]] += count
        self._keep(self._starts < self._stops)
        return start

    def take_any(self, count: int) -> Ints:
        """Takes the lowest `count` ids. There must be that many."""
        sizes = self._stops - self._starts
        taken = np.clip(count - starts_of(sizes), 0, sizes)
        ids = ranges(self._starts, taken)
        self._starts = self._starts + taken
        self._keep(self._starts < self._stops)
        return ids

    def take_whole(self, starts: Ints, stops: Ints) -> NDArray[np.bool_]:
        """Takes each given range that is exactly one free run. Returns a mask of those ranges."""
        runs = np.searchsorted(self._starts, starts).clip(max=len(self._starts) - 1)
        whole = (self._starts[runs] == starts) & (self._stops[runs] == stops)
        self._starts, self._stops = np.delete([self._starts, self._stops], runs[whole], axis=1)
        return whole

    def _keep(self, runs: NDArray[np.bool_]) -> None:
        self._starts, self._stops = self._starts[runs], self._stops[runs]
