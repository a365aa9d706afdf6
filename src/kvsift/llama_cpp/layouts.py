"""Reads llama.cpp's two private layouts: a node of ggml's graph, and a sequence's saved state.

No other file knows either. `probe.py` proves both on each model when it loads.

A saved state is a magic number and a sequence id, then a section for the global layers' KV cache,
one for the sliding layers' if there are any, and then any recurrent state. A section is:

    streams; for each stream a count of cells, and unless that is 0:
        each cell's position, count of sequences, [x, y, token,] and sequence id
        whether values are transposed; layers; the sizes of the keys' and values' rotations
        each layer's keys:   type, 64-bit row size, rows
        each layer's values: the same, or if transposed: type, element size, width, columns
"""

import ctypes
import struct
from collections.abc import Iterator
from ctypes import c_bool, c_char, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.errors import KvsiftError
from kvsift.llama_cpp import VERSION
from kvsift.llama_cpp.library import api, ggml, row_bytes

_op_name = cache(ggml("ggml_op_name", c_char_p, c_int))
_name_address = ggml("ggml_get_name", c_void_p, c_void_p)
_nbytes = ggml("ggml_nbytes", c_size_t, c_void_p)
_elements = ggml("ggml_nelements", c_int64, c_void_p)
_copy_out = ggml("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
_yarn_range = ggml("ggml_rope_yarn_corr_dims", None, c_int, c_int, *[c_float] * 3, c_bool, c_void_p)

_FLOAT_TYPES = {api.GGML_TYPE_F32: torch.float32, api.GGML_TYPE_F16: torch.float16}
_HEADER_BYTES = 8


class LayoutError(KvsiftError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"This build of llama.cpp lays out {what} in a way that kvsift does not know. Install "
            f"the one in llama-cpp-python {VERSION}, unchanged."
        )


def row_dtype(ggml_type: int) -> torch.dtype:
    """Returns the dtype that holds a cache's rows. Quantised blocks are opaque 16-bit words."""
    return _FLOAT_TYPES.get(ggml_type, torch.int16)


class Node(ctypes.Structure):
    """A `ggml_tensor`. A graph's node lasts for its pass, and a cache for its context."""

    _fields_ = (
        ("type", c_int),
        ("_buffer", c_void_p),
        ("_shape", c_int64 * 4),
        ("_strides", c_size_t * 4),
        ("_op", c_int),
        ("_op_params", c_int32 * 16),
        ("_flags", c_int32),
        ("_sources", c_void_p * 10),
        ("_viewed", c_void_p),
        ("_view_offset", c_size_t),
        ("_data", c_void_p),
        ("name", c_char * 64),
    )

    def require_known_layout(self) -> None:
        """Compares this layout with ggml's own accessors, before any pointer in it is followed."""
        address, (a, b, c, d) = ctypes.addressof(self), self._shape
        if (
            _name_address(address) != address + Node.name.offset
            or _elements(address) != a * b * c * d
        ):
            raise LayoutError("its tensors")

    @property
    def is_attention(self) -> bool:
        """Whether this node multiplies a layer's queries by its keys."""
        op = _op_name(self._op)
        return op == b"FLASH_ATTN_EXT" or (op == b"MUL_MAT" and self.name.startswith(b"kq-"))

    @property
    def layer_output(self) -> int | None:
        """The layer, counted from 1, whose output this node is."""
        kind, _, layer = self.name.partition(b"-")
        return int(layer) + 1 if kind == b"l_out" and layer.isdigit() else None

    @property
    def written_cache(self) -> "Node | None":
        """The cache tensor that this node writes new keys or values to."""
        return self.cache_viewed() if _op_name(self._op) == b"SET_ROWS" else None

    def queries(self) -> Tensor:
        """Returns an attention node's [query heads, tokens, dim] queries, stream after stream."""
        return self._source(int(self.name.startswith(b"kq-"))).read().transpose(0, 1).flatten(1, 2)

    def attended(self) -> tuple[bytes, bytes] | None:
        """Returns the names of a flash attention node's key and value caches, if it has both."""
        keys, values = (self._source(index).cache_viewed() for index in (1, 2))
        return (keys.name, values.name) if keys and values and keys.name != values.name else None

    def attention_params(self) -> AttentionParams:
        """Returns a flash attention node's settings."""
        scale, _, softcap = struct.unpack_from("3f", self._op_params)
        sinks = self._source(4).read().flatten() if self._sources[4] else None
        return AttentionParams(scale, softcap=softcap or None, sinks=sinks)

    def rope_frequencies(self) -> Tensor | None:
        """Returns the angle that each pair of dimensions turns by, if this node is a rotation."""
        if _op_name(self._op) != b"ROPE":
            return None
        params = struct.unpack_from("4xi4x2i3f4x2f", self._op_params)
        dims, is_unrounded, context, base, scale, yarn, fast, slow = params
        pairs = torch.arange(dims // 2, dtype=torch.float64)
        frequencies = base ** (-2 * pairs / dims)
        if self._sources[2]:
            frequencies /= self._source(2).read().flatten()[: dims // 2]
        _yarn_range(dims, context, base, fast, slow, not is_unrounded, bounds := (c_float * 2)())
        # YaRN leaves the fastest pairs unscaled, and blends those in a middle range.
        ramp = ((pairs - bounds[0]) / max(0.001, bounds[1] - bounds[0])).clamp(0, 1)
        unscaled = yarn * (1 - ramp) if yarn else 0
        return (frequencies * (unscaled + (1 - unscaled) * scale)).float()

    def read(self) -> Tensor:
        """Returns a float32 copy with four dimensions, the outermost first."""
        if (dtype := _FLOAT_TYPES.get(self.type)) is None:
            raise LayoutError(f"the tensor {self.name.decode()}")
        strides = [stride // dtype.itemsize for stride in self._strides]
        flat = self._bytes(_nbytes(ctypes.addressof(self))).view(dtype)
        return flat.as_strided(self._shape[::-1], strides[::-1]).float()

    def rows(self, count: int, is_transposed: bool = False) -> Tensor:
        """Returns a copy of a cache tensor's first `count` cells, as [cells, row]."""
        width, cells = self._shape[:2]
        data = self._bytes(row_bytes(self.type, width) * (cells if is_transposed else count))
        data = data.view(row_dtype(self.type))
        return data.view(width, cells).T[:count] if is_transposed else data.view(count, -1)

    def _bytes(self, count: int) -> Tensor:
        data = torch.empty(count, dtype=torch.uint8, device="cpu")
        _copy_out(ctypes.addressof(self), data.data_ptr(), 0, count)
        return data

    def _source(self, index: int) -> "Node":
        return Node.from_address(self._sources[index])

    def cache_viewed(self) -> "Node | None":
        """Returns the cache tensor that this one is a view or a cast of, if any."""
        if self._viewed:
            viewed = Node.from_address(self._viewed)
            return viewed if viewed.name.startswith(b"cache_") else None
        # Flash attention casts a float32 cache first.
        return self._source(0).cache_viewed() if _op_name(self._op) == b"CPY" else None


class Packing(NamedTuple):
    """How a context lays out its cache."""

    streams: int = 1
    is_transposed: bool = False
    """Values are transposed where flash attention is off."""


@dataclass(frozen=True)
class Cells:
    """One KV cache's share of a sequence, in order of position."""

    labels: Tensor
    """[cells, 3 or 6], int32: what a section says of each cell, its position first."""
    keys: list[Tensor]
    values: list[Tensor]
    """Each layer's [cells, row], as stored."""
    type: int
    rotations: tuple[int, int]
    """The sizes of the Hadamard transforms of quantised keys and values, or 0."""

    @property
    def positions(self) -> Tensor:
        return self.labels[:, 0]

    def holding(self, keys: list[Tensor], values: list[Tensor], ids: list[int]) -> "Cells":
        """Returns cells of this format with these rows, at the last positions of `ids`."""
        positions = torch.arange(first := len(ids) - len(keys[0]), len(ids), dtype=torch.int32)
        labels = positions[:, None].repeat(1, self.labels.shape[1])
        labels[:, 1], labels[:, -1] = 1, 0
        if labels.shape[1] == 6:
            labels[:, 4] = torch.tensor(ids[first:])
        return replace(self, labels=labels, keys=keys, values=values)

    def parts(self, packing: Packing) -> Iterator[bytes | Tensor]:
        yield struct.pack("2I", packing.streams, len(self.labels))
        yield self.labels
        yield struct.pack("4I", packing.is_transposed, len(self.keys), *self.rotations)
        for index, rows in enumerate([*self.keys, *self.values]):
            if packing.is_transposed and index >= len(self.keys):
                yield from (struct.pack("3I", self.type, rows.itemsize, rows.shape[1]), rows.T)
            else:
                yield from (struct.pack("=iQ", self.type, rows.shape[1] * rows.itemsize), rows)
        yield bytes(4 * (packing.streams - 1))  # llama.cpp restores any stream to the one asked.


class StateFormat(NamedTuple):
    """The sections that one model's states have. With none, a state is never looked into."""

    has_global: bool = False
    has_sliding: bool = False
    label_words: int = 3


@dataclass(frozen=True)
class State:
    """A sequence's cache in host memory. It is never modified, so sequences can share it."""

    header: bytes
    cells: Cells | None
    """The global layers' cells. A partial state has none."""
    sliding: Cells | None
    rest: Tensor
    """The bytes that follow, which hold any recurrent state."""
    _source: tuple[Packing, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, data: Tensor, format: StateFormat, packing: Packing) -> "State":
        """Returns a state whose tensors are views of the bytes in `data`, where they can be."""
        reader = _Reader(data)
        try:
            header = reader.take(_HEADER_BYTES).numpy().tobytes()
            cells = reader.section(format.label_words, packing) if format.has_global else None
            sliding = reader.section(format.label_words, packing) if format.has_sliding else None
        except (ValueError, RuntimeError) as error:
            raise LayoutError("a sequence's state") from error
        source = (packing, data) if reader.is_in_order else None
        return cls(header, cells, sliding, data[reader.offset :].clone(), source)

    def with_cells(self, cells: Cells) -> "State":
        """Returns this partial state, made whole by the global layers' cells."""
        return State(self.header, cells, self.sliding, self.rest)

    def partial(self) -> "State":
        return State(self.header, None, self.sliding, self.rest)

    def packed(self, packing: Packing) -> Tensor:
        """Returns the bytes that restore this state to a context with this packing.

        Rows on the meta device are left unfilled.
        """
        if self._source is not None and self._source[0] == packing:
            return self._source[1]
        parts: list[bytes | Tensor] = [self.header]
        for section in filter(None, (self.cells, self.sliding)):
            parts += section.parts(packing)
        parts.append(self.rest)
        sizes = [len(part) if isinstance(part, bytes) else part.nbytes for part in parts]
        data = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        for part, target in zip(parts, data.split(sizes), strict=True):
            if isinstance(part, bytes):
                ctypes.memmove(target.data_ptr(), part, len(part))
            elif part.nbytes and not part.is_meta:
                _viewed_as(target, part.dtype).view(part.shape).copy_(part)
        return data


def state_format(whole: Tensor, partial: Tensor, positions: range, has_window: bool) -> StateFormat:
    """Finds a model's format from the whole and the partial state of tokens at `positions`."""
    for words in 3, 6:  # M-RoPE and n-gram embeddings add three words to each cell.
        try:
            state = State.parse(whole, format := StateFormat(True, has_window, words), Packing())
        except LayoutError:
            continue
        assert state.cells is not None
        has_positions = state.cells.positions.tolist() == list(positions)
        # Some architectures have further caches, such as sparse attention's index.
        is_all = has_positions and torch.equal(state.partial().packed(Packing()), partial)
        return format if is_all else StateFormat()
    raise LayoutError("a sequence's state")


def _viewed_as(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Reinterprets bytes in place. Unlike `view`, it allows any offset."""
    return torch.frombuffer(data.numpy(), dtype=dtype)


class _Reader:
    def __init__(self, data: Tensor) -> None:
        self._data, self.offset, self.is_in_order = data, 0, True

    def take(self, count: int) -> Tensor:
        if self.offset + count > len(self._data):
            raise ValueError("the state ends early")
        self.offset += count
        return self._data[self.offset - count : self.offset]

    def numbers(self, format: str) -> tuple[int, ...]:
        return struct.unpack(format, self.take(struct.calcsize(format)).numpy().data)

    def section(self, label_words: int, packing: Packing) -> Cells:
        if self.numbers("I") != (packing.streams,):
            raise ValueError("the count of streams is wrong")
        counts = (self.numbers("I")[0] for _ in range(packing.streams))
        (cells,) = [self._cells(count, label_words, packing) for count in counts if count]
        return cells

    def _cells(self, count: int, label_words: int, packing: Packing) -> Cells:
        labels = _viewed_as(self.take(4 * label_words * count), torch.int32).view(count, -1)
        is_transposed, layers, key_rotation, value_rotation = self.numbers("4I")
        if is_transposed != packing.is_transposed or (labels[:, 1] != 1).any():
            raise ValueError("the cells' labels are of another size")
        parts, ggml_type = [], api.GGML_TYPE_F16
        for index in range(2 * layers):
            if is_transposed and index >= layers:
                ggml_type, itemsize, width = self.numbers("3I")
                columns = _viewed_as(self.take(itemsize * width * count), row_dtype(ggml_type))
                parts.append(columns.view(width, count).T)
            else:
                ggml_type, size = self.numbers("=iQ")
                rows = _viewed_as(self.take(size * count), row_dtype(ggml_type))
                parts.append(rows.view(count, -1))
        if (labels[:, 0].diff() < 0).any():  # Sequences that share a context take any free cell.
            order, self.is_in_order = labels[:, 0].argsort(), False
            labels, parts = labels[order], [part[order] for part in parts]
        return Cells(
            labels, parts[:layers], parts[layers:], ggml_type, (key_rotation, value_rotation)
        )
