"""The step that SnapKV and CAKE share: smoothing scores along the keys."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError, require_count

POOLS: dict[str, Callable[..., Tensor]] = {"avg": F.avg_pool1d, "max": F.max_pool1d}


def require_kernel(kernel: int) -> None:
    require_count("kernel", kernel, 1)
    if kernel % 2 == 0:
        raise KvsiftError(f"kernel must be odd, so that it has a centre, not {kernel}.")


def pool_before_window(scores: Tensor, window: int, kernel: int, pooling: str) -> Tensor:
    """[heads, group, tokens] -> [heads, tokens], zero in the window."""
    tokens = scores.shape[-1]
    if tokens <= window:
        return scores.new_zeros(scores.shape[0], tokens)
    # The window goes first: pooled, its large scores would leak onto the tokens before it.
    pooled = POOLS[pooling](scores[..., :-window], kernel, 1, kernel // 2)
    return F.pad(pooled.mean(dim=1), (0, window))
