"""When a request is cut, and by how much. It follows from lengths alone.

So the scheduler frees blocks without hearing from the workers, and a request that is preempted
meets the same cuts when it is computed again. Kept tokens are packed into a request's last blocks:

    before:  [tttttttt][tttttttt][tttttttt][tttt....]
    after:     freed     freed   [kkkkkkkk][kkkk....]
"""

from collections.abc import Iterator
from typing import NamedTuple

from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.vllm.settings import Settings


class Cut(NamedTuple):
    at: int
    """The tokens that have been computed by then."""
    evicted: int
    """The tokens of the blocks that it and earlier cuts free."""
    since: int
    """As in kvsift's own engine, only the queries from here on score it."""


class CutPlan(NamedTuple):
    settings: Settings
    prompt: int
    longest: int
    """With its whole answer."""
    block: int

    @property
    def policy(self) -> Policy:
        return self.settings.for_prompt(self.prompt)

    def cuts(self) -> Iterator[Cut]:
        """Each keeps the budget, and what else fills its first block."""
        evicted = since = 0
        for at, kept in CutSchedule(self.policy).cuts(self.prompt):
            if at + 1 >= self.longest:  # No later step would read the cache.
                return
            if (whole_blocks := (at - kept) // self.block * self.block) > evicted:
                yield Cut(at, evicted := whole_blocks, since)
            since = at
