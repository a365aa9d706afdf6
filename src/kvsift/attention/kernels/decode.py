"""Paged decode attention over heads of unequal length, in the manner of Flash-Decoding.

Each head is split into spans, which one kernel reads in parallel. Another writes the new token and
merges the spans by their log-sum-exp. The grid depends only on the batch size, and lengths are read
from the block tables, so one CUDA graph serves every step.
"""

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
from kvsift.attention.params import DecodeCall
from kvsift.cache import block_pool, block_table, codec

BLOCK_SIZE = tl.constexpr(block_pool.BLOCK_SIZE)
ADDRESSES_PER_BLOCK = tl.constexpr(block_pool.ADDRESSES_PER_BLOCK)
HEADER_SIZE = tl.constexpr(block_table.HEADER_SIZE)
STEPS_PER_OCTAVE = tl.constexpr(codec.STEPS_PER_OCTAVE)
OCTAVE_OFFSET = tl.constexpr(codec.OCTAVE_OFFSET)
LARGEST_BYTE, LARGEST_NIBBLE = (tl.constexpr(codec.LARGEST_CODE[bits]) for bits in (8, 4))

_STORED = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
}
_TILE_BYTES = 2**15
# The longest head can hold ten times the mean, so heads are split even in a large batch.
_MIN_SPANS, _MAX_SPANS, _TARGET_PROGRAMS = 8, 32, 2048


def attend(call: DecodeCall) -> Tensor:
    """Implements `AttentionBackend.decode`."""
    query, key, value, params, metadata, layer = call
    inputs, format = metadata.inputs_on(query.device), metadata.format(layer)
    rows, heads = key.shape[:2]
    group = query.shape[1] // heads
    query, key, value = (part[:, :, 0].contiguous() for part in (query, key, value))
    if format.bits == 4:  # A 4-bit cache is stored after a Hadamard transform.
        query = codec.hadamard(query).to(query.dtype)
        key, value = codec.hadamard(key), codec.hadamard(value)
    spans = triton.next_power_of_2(_TARGET_PROGRAMS // rows // heads)
    spans = min(_MAX_SPANS, max(_MIN_SPANS, spans))
    parts = query.new_empty(rows, heads, group, spans, format.value_dim, dtype=torch.float32)
    lses = parts.new_empty(parts.shape[:-1])
    output = query.new_empty(rows, 1, heads * group, format.value_dim)
    arguments = inputs[0], inputs[1 + layer], parts, lses, params.scale
    constants = {
        "KEY_DIM": format.key_dim,
        "VALUE_DIM": format.value_dim,
        "GROUP": group,
        "SPANS": spans,
        "STORED": _STORED[format.dtype],
        "SOFTCAP": params.softcap,
    }
    widest = padded(max(format.key_dim, format.value_dim))
    tile = min(64, padded(_TILE_BYTES // (2 * widest * query.itemsize)))
    options = {"WINDOW": params.window, "TILE": tile, "num_stages": 2}
    launch(_attend_to_spans, (spans, heads, rows), query, *arguments, **options, **constants)
    extra = key, value, params.sinks, output
    launch(_append_and_merge, (group, heads, rows), query, *arguments, *extra, **constants)
    return codec.hadamard(output).to(output.dtype) if format.bits == 4 else output


@triton.jit
def _head_of(table, head, position):
    """Returns the head's block addresses, its first used slot, and the new token's slot."""
    header = table.to(tl.pointer_type(tl.int64)) + head * HEADER_SIZE
    first, new = tl.load(header + 1), position + tl.load(header + 2)
    return header + tl.load(header), first.to(tl.int32), new.to(tl.int32)


@triton.jit
def _slots_of(blocks, slots, part, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """Returns pointers to the slots' keys, values, positions or scales (`part` 0, 1, 2 or 3)."""
    addresses = tl.load(blocks + slots // BLOCK_SIZE * ADDRESSES_PER_BLOCK + part)
    # Without the hint, the compiler cannot tell that 16-byte loads are aligned.
    starts = tl.multiple_of(addresses.to(tl.pointer_type(DTYPE)), 16)
    return starts + slots % BLOCK_SIZE * WIDTH


@triton.jit
def _scale_of(exponents):
    return tl.exp2(exponents.to(tl.float32) / STEPS_PER_OCTAVE - OCTAVE_OFFSET)


@triton.jit
def _read(blocks, slots, used, part, STORED: tl.constexpr, DIM: tl.constexpr):
    if STORED == tl.uint8:  # Each byte holds two 4-bit codes, one from each half of the vector.
        dims = tl.arange(0, padded(DIM))[None, :]
        starts = _slots_of(blocks, slots, part, STORED, DIM // 2)
        present = used[:, None] & (dims < DIM)
        pairs = tl.load(starts[:, None] + dims % (DIM // 2), mask=present).to(tl.int32)
        codes = tl.where(dims < DIM // 2, pairs & 15, pairs >> 4)
        vectors = tl.where(present, codes.to(tl.float32) - 7.5, 0.0)
    else:
        vectors = load_rows(_slots_of(blocks, slots, part, STORED, DIM), used, DIM)
    if STORED.is_int():
        exponents = tl.load(_slots_of(blocks, slots, 3, tl.int8, 2) + part)
        return vectors.to(tl.float32) * _scale_of(exponents)[:, None]
    else:
        return vectors


@triton.jit
def _nibbles(steps):
    return tl.clamp(tl.floor(steps + 8), 0.0, 15.0)


@triton.jit
def _write(blocks, slot, source, writes, part, STORED: tl.constexpr, DIM: tl.constexpr):
    """Stores the vector from `source` if `writes`. Returns it as later steps will read it."""
    always = slot >= 0
    vector = load_rows(source, always, DIM).to(tl.float32)
    if STORED.is_int():
        largest = tl.maximum(tl.max(tl.abs(vector), 1), 1e-30)
        octaves = tl.log2(largest / (LARGEST_BYTE if STORED == tl.int8 else LARGEST_NIBBLE))
        exponent = tl.clamp(tl.ceil((octaves + OCTAVE_OFFSET) * STEPS_PER_OCTAVE), -128.0, 127.0)
        scale = _scale_of(exponent)[:, None]
        tl.store(_slots_of(blocks, slot, 3, tl.int8, 2) + part, exponent.to(tl.int8), mask=writes)
    if STORED == tl.uint8:
        low, dims = _nibbles(vector / scale), tl.arange(0, padded(DIM))[None, :]
        present = always[:, None] & (dims < DIM // 2)
        high = _nibbles(tl.load((source + DIM // 2)[:, None] + dims, mask=present, other=0) / scale)
        pairs = (low + 16 * high).to(tl.uint8)
        store_rows(_slots_of(blocks, slot, part, STORED, DIM // 2), pairs, writes, DIM // 2)
        return (low - 7.5) * scale
    elif STORED == tl.int8:
        codes = tl.clamp(tl.floor(vector / scale + 0.5), -127.0, 127.0)
        store_rows(_slots_of(blocks, slot, part, STORED, DIM), codes.to(tl.int8), writes, DIM)
        return codes * scale
    else:
        store_rows(_slots_of(blocks, slot, part, STORED, DIM), vector.to(STORED), writes, DIM)
        return vector.to(STORED).to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["positions", "tables"])
def _attend_to_spans(
    query,  # [rows, heads, group, key dim]
    positions,
    tables,
    parts,  # [rows, heads, group, spans, value dim]
    lses,  # [rows, heads, group, spans]
    scale,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    SPANS: tl.constexpr,
    STORED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    span, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    table = tl.load(tables + row)
    if table == 0:
        return
    position = tl.load(positions + row)
    blocks, first, new = _head_of(table, head, position)
    if WINDOW is not None:  # Positions rise with each slot, so at most WINDOW slots are visible.
        first = tl.maximum(first, new - WINDOW + 1)
    length = tl.cdiv(new - first, SPANS * TILE) * TILE
    start = first + span * length
    stop = tl.minimum(new, start + length)
    # A group's query heads are the rows of one matrix product, so its keys are read once.
    in_group = tl.arange(0, padded(GROUP)) < GROUP
    query_heads = (row * tl.num_programs(1) + head) * GROUP + tl.arange(0, padded(GROUP))
    indices = query_heads * SPANS + span
    row_max = tl.full([padded(GROUP)], NO_LOGIT, tl.float32)
    if start >= stop:
        tl.store(lses + indices, row_max, mask=in_group)
        return
    queries = load_rows(query + query_heads * KEY_DIM, in_group, KEY_DIM)
    total = tl.zeros([padded(GROUP)], tl.float32)
    accumulator = tl.zeros([padded(GROUP), padded(VALUE_DIM)], tl.float32)
    for tile_start in range(start, stop, TILE):
        slots = tile_start + tl.arange(0, TILE)
        used = slots < stop
        slots = tl.minimum(slots, stop - 1)  # The table has no address past the last slot.
        keys = _read(blocks, slots, used, 0, STORED, KEY_DIM).to(queries.dtype)
        values = _read(blocks, slots, used, 1, STORED, VALUE_DIM).to(queries.dtype)
        if WINDOW is not None:
            used &= tl.load(_slots_of(blocks, slots, 2, tl.int32, 1)) > position - WINDOW
        logits = to_logits(product(queries, tl.trans(keys)), scale, SOFTCAP)
        logits = tl.where(used[None, :], logits, float("-inf"))
        row_max, total, accumulator = online_softmax(logits, values, row_max, total, accumulator)
    total = tl.maximum(total, 1.0)  # It is below 1 only if every slot was out of the window.
    store_rows(parts + indices * VALUE_DIM, accumulator / total[:, None], in_group, VALUE_DIM)
    tl.store(lses + indices, row_max + tl.log2(total), mask=in_group)


@triton.jit(do_not_specialize_on_alignment=["positions", "tables"])
def _append_and_merge(
    query,
    positions,
    tables,
    parts,
    lses,
    scale,
    key,  # [rows, heads, key dim]
    value,  # [rows, heads, value dim]
    sinks,  # [heads, group], or None
    output,  # [rows, heads, group, value dim]
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    SPANS: tl.constexpr,
    STORED: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    member, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane = row * tl.num_programs(1) + head + tl.arange(0, 1)  # The helpers need shape [1].
    query_head, always = lane * GROUP + member, lane >= 0
    table = tl.load(tables + row)
    merged = tl.zeros([1, padded(VALUE_DIM)], tl.float32)
    if table != 0:
        position = tl.load(positions + row)
        blocks, _, new = _head_of(table, head, position)
        slot, writes = new + tl.arange(0, 1), query_head % GROUP == 0
        new_key = _write(blocks, slot, key + lane * KEY_DIM, writes, 0, STORED, KEY_DIM)
        new_value = _write(blocks, slot, value + lane * VALUE_DIM, writes, 1, STORED, VALUE_DIM)
        tl.store(_slots_of(blocks, slot, 2, tl.int32, 1), position.to(tl.int32), mask=writes)

        new_query = load_rows(query + query_head * KEY_DIM, always, KEY_DIM)
        logit = to_logits(tl.sum(new_query.to(tl.float32) * new_key), scale, SOFTCAP)
        indices = query_head * SPANS + tl.arange(0, SPANS)
        span_lses = tl.load(lses + indices)
        used = span_lses != NO_LOGIT
        span_outputs = load_rows(parts + indices * VALUE_DIM, used, VALUE_DIM)
        row_max = tl.maximum(tl.max(span_lses), logit)
        shares, new_share = tl.exp2(span_lses - row_max), tl.exp2(logit - row_max)
        total = tl.sum(shares) + new_share
        if sinks is not None:
            sink = tl.load(sinks + head * GROUP + member).to(tl.float32)
            total += tl.exp2(sink * LOG2_E - row_max)
        from_spans = tl.sum(span_outputs * shares[:, None], 0)[None, :]
        merged = (from_spans + new_value * new_share) / total
    target = output + query_head * VALUE_DIM
    store_rows(target, merged.to(output.dtype.element_ty), always, VALUE_DIM)
