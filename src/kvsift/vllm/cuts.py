"""Fits cuts to vLLM's blocks, and bounds the memory that they take. Nothing here imports vLLM.

A request's cuts follow from its lengths alone. So the scheduler frees blocks without hearing from
the workers, and a preempted request meets the same cuts when it is computed again.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from kvsift.eviction.in_place import CacheShape, CutProgress, PlannedCut, splits_heads
from kvsift.eviction.names import LARGEST_REQUESTED_OPTION
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers import TOVA
from kvsift.vllm.settings import Settings

WINDOW_TOKENS = 2048
"""No request begins a cut's window while the open windows total this many tokens."""
_SMALLEST_WORKSPACE = 2**30
_MARGIN = 2**28  # This covers fragmentation, and work that does not grow with the tokens.


class CutPlan(NamedTuple):
    """What the scheduler sends to the workers with a new request."""

    settings: Settings
    prompt_length: int
    max_length: int
    block_size: int

    @property
    def policy(self) -> Policy:
        return self.settings.for_prompt(self.prompt_length)

    def cuts(self) -> Iterator[PlannedCut]:
        """Yields the cuts that free a block. Each keeps its budget, rounded up to whole blocks."""
        policy, evicted, previous = self.policy, 0, 0
        for length, kept in CutSchedule(policy).cuts(self.prompt_length):
            if policy.scorer is None or length + 1 >= self.max_length:  # No step would follow.
                return
            if (freed := (length - kept) // self.block_size * self.block_size) > evicted:
                window = range(max(previous, length - policy.scorer.window), length)
                yield PlannedCut(length, evicted := freed, window)
            previous = length

    def start(self) -> CutProgress:
        return CutProgress(self.policy, self.cuts())


class CutMemory(NamedTuple):
    """What a worker sets aside, which is enough for any policy that a request may name."""

    workspace: int
    """The bytes that one batch of a cut may take."""
    queries: int
    """The most tokens whose queries are remembered at once."""

    @classmethod
    def of(
        cls, shape: CacheShape, scorer: Scorer | None, max_length: int, max_requests: int
    ) -> "CutMemory":
        """Returns the memory to set aside on a server whose default scorer is `scorer`."""
        window, unsplit = max(LARGEST_REQUESTED_OPTION, scorer.window if scorer else 0), TOVA.window
        if scorer is not None and not splits_heads(scorer):
            unsplit = max(unsplit, scorer.window)
        one_head = shape.scoring_bytes(max_length, window)
        all_heads = shape.heads * shape.scoring_bytes(max_length, unsplit)
        queries = min(WINDOW_TOKENS + window, max_requests * window)
        return cls(max(_SMALLEST_WORKSPACE, one_head, all_heads), queries)

    @property
    def reserved(self) -> int:
        """The bytes that must stay free for a cut."""
        return self.workspace + _MARGIN

    def left_for_cache(self, shape: CacheShape, available: int) -> int:
        """Returns `available` bytes less the queries' buffer and an int32 position for each key."""
        vector = shape.dim * shape.dtype.itemsize
        available -= self.queries * shape.layers * shape.heads * shape.group * vector
        return available * 2 * vector // (2 * vector + 4)


class BlockCache(NamedTuple):
    """Presents vLLM's KV cache as a `SlotCache`. It holds getters, as vLLM may swap the tensors."""

    layer: Callable[[int], Tensor]
    """Returns one layer's cache, [blocks, heads, block size, key dim + value dim]."""
    block_table: Callable[[], Tensor]
    """Returns [rows, blocks]: each request's block ids, with the freed ones still listed."""
    block_size: int
    key_dim: int

    def slots(self, rows: Tensor, places: Tensor) -> Tensor:
        blocks = self.block_table()[rows, places // self.block_size].long()
        return blocks * self.block_size + places % self.block_size

    def read(self, layer: int, slots: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.layer(layer).tensor_split([self.key_dim], dim=-1)
        index = slots // self.block_size, heads, slots % self.block_size
        return keys[index], values[index]

    def write(self, layer: int, slots: Tensor, heads: Tensor, keys: Tensor, values: Tensor) -> None:
        all_keys, all_values = self.layer(layer).tensor_split([self.key_dim], dim=-1)
        index = slots // self.block_size, heads, slots % self.block_size
        all_keys[index], all_values[index] = keys, values
