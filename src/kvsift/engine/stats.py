"""What a cache holds."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a cache holds now. The tuples have an entry for each row of the batch."""

    seen_tokens: tuple[int, ...]
    kept_tokens: tuple[float, ...]
    """Per KV head, averaged over the layers."""
    cache_bytes: int
    """The blocks behind keys and values, free slots included."""
    position_bytes: int
    full_cache_bytes: int
    """What keys and values would take with nothing evicted and no padding."""
    state_bytes: int = 0
    """What recurrent and convolutional layers carry. It comes on top, and is never evicted."""
    wide_bytes: int = 0
    """A chat's cache from before its late cut, which the next turn continues. It comes on top."""
    compiled: bool
    """Whether decoding is compiled: asked for, and not found impossible."""
    warmup_s: float
    """Time spent compiling, and capturing CUDA graphs, so far."""
