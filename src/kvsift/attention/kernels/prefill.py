"""Prefill attention in the manner of FlashAttention-2, and scoring with no attention matrix.

Scoring takes two passes. The first gives each query's log-sum-exp. The second forms the weights
again, a tile of keys at a time, and reduces them over the queries.
"""

from itertools import pairwise
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvsift.attention.kernels.common import (
    LOG2_E,
    NO_LOGIT,
    launch,
    load_rows,
    online_softmax,
    padded,
    product,
    store_rows,
    to_logits,
)
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.cache.transfer import to_device

_TILE_BYTES = 2**14
# These vary from call to call, and Triton would recompile for 1 and for multiples of 16.
_VARYING = ["new", "past", "positions_stride"]
_UNALIGNED = ["positions", "first_columns", "bounds"]


class FlashPrefill:
    """Launches the kernels for one layer. Its arguments are as for `AttentionBackend.prefill`."""

    def __init__(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, bounds: list[int] | None = None
    ) -> None:
        self._heads, self._group, self._new, dim = queries.shape
        self._queries, keys, self._values, positions = (
            part if part.stride(-1) == 1 else part.contiguous() for part in (queries, *kv)
        )
        self._bounds, self._sinks, self._tokens = bounds or [0, self._new], params.sinks, kv.tokens
        first_columns = params.padding or (0,) * self._heads
        self._offsets = to_device([*first_columns, *self._bounds], queries.device, torch.int32)
        self._lses = queries.new_empty(queries.shape[:3], dtype=torch.float32)
        widest = padded(max(dim, kv.values.shape[-1]))
        self._tile = min(64, padded(_TILE_BYTES // (widest * queries.itemsize)))
        self._common_arguments: dict[str, Any] = {
            "keys": keys.to(queries.dtype),
            "positions": positions,
            "lses": self._lses,
            "first_columns": self._offsets,
            "scale": params.scale,
            "new": self._new,
            "past": kv.tokens - self._new,
            "query_strides": self._queries.stride()[:3],
            "key_strides": keys.stride()[:2],
            "positions_stride": positions.stride(0),
            "KEY_DIM": dim,
            "GROUP": self._group,
            "SOFTCAP": params.softcap,
            "WINDOW": params.window,
            "TILE": self._tile,
        }

    def output(self, received: Tensor | None = None) -> Tensor:
        """Returns the attention output, [new, heads, group, dim], and adds to `received`."""
        dim = self._values.shape[-1]
        output = self._queries.new_empty(self._new, self._heads, self._group, dim)
        self._attend(output)
        if received is not None:
            received += self._scores(strongest=False)[0]
        return output

    def strongest(self) -> tuple[Tensor, Tensor]:
        self._attend(None)
        squares, largest = self._scores(strongest=True)
        return largest, squares

    def _attend(self, output: Tensor | None) -> None:
        dim, values = self._values.shape[-1], self._values.to(self._queries.dtype)
        longest = max(stop - start for start, stop in pairwise(self._bounds))
        rows = 2 * self._tile
        launch(
            _attend,
            (triton.cdiv(longest, rows), self._heads * self._group, len(self._bounds) - 1),
            self._queries,
            values=values,
            sinks=self._sinks,
            output=output,
            bounds=self._offsets[self._heads :],
            value_strides=values.stride()[:2],
            VALUE_DIM=dim,
            ROWS=rows,
            num_warps=8 if rows == 128 else 4,
            num_stages=2,
            **self._common_arguments,
        )

    def _scores(self, strongest: bool) -> Tensor:
        scores = self._lses.new_empty(1 + strongest, self._heads, self._tokens)
        grid = triton.cdiv(self._tokens, self._tile), self._heads
        options = {"scores": scores, "STRONGEST": strongest, "num_stages": 2}
        launch(_score, grid, self._queries, **options, **self._common_arguments)
        return scores


@triton.jit
def _visible(query_columns, columns, stop, positions, WINDOW: tl.constexpr):
    """Returns which columns each query may attend to. Columns from `stop` on do not exist."""
    visible = (columns <= query_columns) & (columns < stop)
    if WINDOW is not None:
        too_old = tl.load(positions + query_columns, mask=query_columns < stop, other=0) - WINDOW
        visible &= tl.load(positions + columns, mask=columns < stop, other=0) > too_old
    return visible


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_UNALIGNED)
def _attend(
    queries,
    keys,
    values,
    positions,
    sinks,
    output,  # [new, heads, group, value dim], or None if only `lses` are wanted
    lses,  # [heads, group, new]
    first_columns,  # [heads]: the first column that is not padding
    bounds,  # [prompts + 1]
    scale,
    new,
    past,
    query_strides,
    key_strides,
    value_strides,
    positions_stride,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    query_head, prompt = tl.program_id(1).to(tl.int64), tl.program_id(2)
    head, member = query_head // GROUP, query_head % GROUP
    prompt_start, prompt_stop = tl.load(bounds + prompt), tl.load(bounds + prompt + 1)
    # The last queries have the most work, so they start first.
    top = prompt_start + (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    if top >= prompt_stop:
        return
    rows = top + tl.arange(0, ROWS).to(tl.int64)
    present = rows < prompt_stop
    queries += head * query_strides[0] + member * query_strides[1]
    keys, values = keys + head * key_strides[0], values + head * value_strides[0]
    positions += head * positions_stride
    query_tile = load_rows(queries + rows * query_strides[2], present, KEY_DIM)

    row_max, total = tl.full([ROWS], NO_LOGIT, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # A sink is a first key with no value.
        row_max = total + tl.load(sinks + query_head).to(tl.float32) * LOG2_E
        total += 1
    weighted = tl.zeros([ROWS, padded(VALUE_DIM)], tl.float32)
    first = prompt_start + tl.load(first_columns + head)
    stop = past + tl.minimum(top + ROWS, prompt_stop)
    if WINDOW is None:
        unmasked_stop = first + (past + top - first) // TILE * TILE
    else:
        first = tl.maximum(first, past + top - WINDOW + 1)
        unmasked_stop = first
    for masked in tl.static_range(2):  # First the tiles that need no mask, then the rest.
        start, end = (unmasked_stop, stop) if masked else (first, unmasked_stop)
        for left in range(start, end, TILE):
            columns = left + tl.arange(0, TILE).to(tl.int64)
            used = columns < stop if masked else tl.full([TILE], True, tl.int1)
            key_tile = load_rows(keys + columns * key_strides[1], used, KEY_DIM)
            logits = to_logits(product(query_tile, tl.trans(key_tile)), scale, SOFTCAP)
            if masked:
                visible = _visible(past + rows[:, None], columns[None, :], stop, positions, WINDOW)
                logits = tl.where(visible, logits, float("-inf"))
            # With no output, the compiler drops the values' product as unused.
            value_tile = load_rows(values + columns * value_strides[1], used, VALUE_DIM)
            row_max, total, weighted = online_softmax(logits, value_tile, row_max, total, weighted)

    total = tl.maximum(total, 1.0)  # It is below 1 only in rows past the end.
    tl.store(lses + query_head * new + rows, row_max + tl.log2(total), mask=present)
    if output is not None:
        starts = output + (rows * tl.num_programs(1) + query_head) * VALUE_DIM
        result = (weighted / total[:, None]).to(output.dtype.element_ty)
        store_rows(starts, result, present, VALUE_DIM)


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=_UNALIGNED[:2])
def _score(
    queries,
    keys,
    positions,
    lses,
    first_columns,
    scores,  # [1 or 2, heads, tokens]: the sum, or with STRONGEST the sum of squares and the max
    scale,
    new,
    past,
    query_strides,
    key_strides,
    positions_stride,
    KEY_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    STRONGEST: tl.constexpr,
):
    left, head, tokens = tl.program_id(0) * TILE, tl.program_id(1).to(tl.int64), past + new
    columns, first = left + tl.arange(0, TILE).to(tl.int64), tl.load(first_columns + head)
    used = (columns >= first) & (columns < tokens)
    key_tile = load_rows(keys + head * key_strides[0] + columns * key_strides[1], used, KEY_DIM)
    positions += head * positions_stride
    stop = tl.where(left + TILE > first, new, 0)
    if WINDOW is not None:
        stop = tl.minimum(stop, left + TILE + WINDOW - past)
    sums, largest = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for top in range(tl.maximum(left - past, 0), stop, TILE):
        rows = top + tl.arange(0, TILE).to(tl.int64)
        present = rows < new
        weights = tl.zeros([TILE, TILE], tl.float32)  # [keys, queries]
        for member in range(GROUP):
            starts = queries + head * query_strides[0] + rows * query_strides[2]
            query_tile = load_rows(starts + member * query_strides[1], present, KEY_DIM)
            lse = tl.load(lses + (head * GROUP + member) * new + rows, mask=present, other=0)
            logits = to_logits(product(key_tile, tl.trans(query_tile)), scale, SOFTCAP)
            # A visible logit never exceeds its log-sum-exp. A masked one may, and would overflow.
            head_weights = tl.exp2(tl.minimum(logits - lse[None, :], 0.0))
            weights = tl.maximum(weights, head_weights) if STRONGEST else weights + head_weights
        visible = _visible(past + rows[None, :], columns[:, None], tokens, positions, WINDOW)
        weights = tl.where(visible & used[:, None] & present[None, :], weights, 0.0)
        if STRONGEST:
            largest = tl.maximum(largest, tl.max(weights, 1))
            sums += tl.sum(weights * weights, 1)
        else:
            sums += tl.sum(weights, 1) / GROUP
    scores += head * tokens + columns
    tl.store(scores, sums, mask=columns < tokens)
    if STRONGEST:
        tl.store(scores + tl.num_programs(1) * tokens, largest, mask=columns < tokens)
