"""Finds a model's cache by running a few tokens, and proves llama.cpp's private layouts on it.

No architecture is named. A global layer is one whose rows are in the first section of a saved
state, and attention computed here from its queries, keys and values must equal llama.cpp's.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.codec import hadamard
from kvsift.cache.layer import DenseKV
from kvsift.cache.rope import PROBE_DISTANCE, Rope, candidate_ropes, differs, infer_rope
from kvsift.llama_cpp.context import ContextSpec, LlamaContext, Token
from kvsift.llama_cpp.gguf import dequantised
from kvsift.llama_cpp.layouts import (
    Cells,
    LayoutError,
    Node,
    Packing,
    State,
    StateFormat,
    state_format,
)
from kvsift.llama_cpp.weights import CACHE_DTYPES, Weights

_TOKENS = 4


class GlobalLayer(NamedTuple):
    """A layer that attends to the whole sequence, and caches keys and values for it."""

    key_cache: bytes
    value_cache: bytes
    """The names of its tensors."""
    heads: int
    query_heads: int
    key_dim: int
    value_dim: int
    params: AttentionParams
    rope: Rope | None = None


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The shape of a model's cache, in one of llama.cpp's cache types."""

    type: int
    format: StateFormat
    sample: State
    """A few tokens' state, which gives the format of the cells."""
    layers: list[GlobalLayer]
    calls: list[int | None]
    """For each attention in a pass, the global layer whose cache it reads, if any."""
    obstacle: str | None
    """Why nothing can be evicted from this model, if that is so."""
    skips_rows: bool
    """Whether some layers have queries only for the tokens with logits, unless told otherwise."""
    layer_bytes: tuple[int, ...]
    """What one token adds to each global layer, or to the whole cache if there is an obstacle."""
    window: int
    """The sliding layers' window, or 0."""
    fixed_bytes: int
    """The most that a sequence's sliding and recurrent layers hold."""

    @property
    def is_quantised(self) -> bool:
        return self.type not in CACHE_DTYPES.values()

    @property
    def cells(self) -> Cells:
        assert self.sample.cells is not None
        return self.sample.cells

    def cells_for(self, held: int, length: int) -> int:
        """Returns the cells that a context needs for a sequence whose global layers hold `held`.

        llama.cpp gives the sliding layers no more cells than the global ones have.
        """
        return max(held, min(length, self.window))

    def vectors(self, layer: int, rows: Tensor, are_values: bool = False) -> Tensor:
        """Decodes a layer's [cells, row] to float32 [heads, cells, dim]."""
        floats = rows if rows.is_floating_point() else dequantised(rows, self.type)
        by_head = floats.unflatten(1, (self.layers[layer].heads, -1)).transpose(0, 1)
        by_head = by_head.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return _without_hadamard(by_head, self.cells.rotations[are_values])

    def queries(self, layer: int, node: Node) -> Tensor:
        """Returns an attention node's [heads, group, tokens, dim] queries."""
        queries = node.queries().unflatten(0, (self.layers[layer].heads, -1))
        return _without_hadamard(queries, self.cells.rotations[0])


def _without_hadamard(vectors: Tensor, size: int) -> Tensor:
    """Undoes the transform that a quantised cache, and the queries that meet it, are under."""
    return hadamard(vectors.unflatten(-1, (-1, size))).flatten(-2) if size else vectors


class _Attention(NamedTuple):
    caches: tuple[bytes, bytes] | None
    queries: Tensor  # [query heads, tokens, dim]
    output: Tensor  # [tokens, query heads, dim]
    params: AttentionParams


class _Pass:
    """Runs the probe's tokens from position `first` on, in a context of their own."""

    def __init__(
        self, weights: Weights, cache_type: int, first: int, skips_rows: bool = False
    ) -> None:
        self.attentions, self.frequencies = list[_Attention](), list[Tensor]()
        spec = ContextSpec(
            cells=_TOKENS,
            batch_tokens=_TOKENS,
            type=cache_type,
            flash_attention=True,
            is_watched=True,
        )
        self.context = LlamaContext(weights, spec, StateFormat())
        self.skips_rows = skips_rows
        if skips_rows:
            self.context.keep_every_row(True)
        ids = [weights.vocabulary * (n + 1) // (2 * _TOKENS) for n in range(_TOKENS)]
        tokens = [Token(id, first + n, 0, n == _TOKENS - 1) for n, id in enumerate(ids)]
        self.context.run(tokens, self._watch)
        self.whole, self.partial = (self.context.state_bytes(0, flag) for flag in (False, True))

    def _watch(self, node: Node) -> Callable[[], None] | None:
        if (frequencies := node.rope_frequencies()) is not None:
            self.frequencies.append(frequencies)
        return partial(self._record, node) if node.is_attention else None

    def _record(self, node: Node) -> None:
        if not node.name.startswith(b"kq-"):  # Some architectures refuse flash attention.
            parts = node.attended(), node.queries(), node.read()[0], node.attention_params()
            self.attentions.append(_Attention(*parts))

    def rows(self, caches: tuple[bytes, bytes]) -> list[Tensor]:
        return [self.context.cache_rows(name, _TOKENS) for name in caches]


def probe(weights: Weights, cache_type: int) -> Geometry:
    """Probes the model with an unquantised cache."""
    first = _Pass(weights, cache_type, 0)
    if any(attention.queries.shape[1] < _TOKENS for attention in first.attentions):
        first = _Pass(weights, cache_type, 0, skips_rows=True)
    format, has_global = StateFormat(), len(first.whole) > len(first.partial)
    if has_global and first.attentions and all(attention.caches for attention in first.attentions):
        format = state_format(first.whole, first.partial, range(_TOKENS), bool(weights.window))
    sample, caches = State.parse(first.whole, format, Packing()), dict[tuple[bytes, bytes], int]()
    layers = _global_layers(first, sample.cells, caches) if sample.cells else []
    calls = [attention.caches and caches.get(attention.caches) for attention in first.attentions]
    geometry = _sized(weights, cache_type, first, format, layers, calls)
    if not has_global or (sample.cells and not sample.cells.keys):
        obstacle = "it has only sliding or recurrent layers"
    elif sample.cells is None or len(layers) != len(sample.cells.keys):
        obstacle = "kvsift did not find plain keys and values in llama.cpp's cache"
    elif not _attends_alike(geometry, first):
        obstacle = "its attention depends on more than its queries and keys"
    else:
        _require_round_trip(weights, geometry)
        return replace(geometry, layers=_with_ropes(weights, geometry, first))
    return replace(_sized(weights, cache_type, first, StateFormat(), [], calls), obstacle=obstacle)


def quantised(weights: Weights, geometry: Geometry, cache_type: int) -> Geometry:
    """Returns the same model's geometry with a quantised cache."""
    first = _Pass(weights, cache_type, 0, geometry.skips_rows)
    result = _sized(weights, cache_type, first, geometry.format, geometry.layers, geometry.calls)
    return replace(result, obstacle=geometry.obstacle)


def _sized(
    weights: Weights,
    cache_type: int,
    first: _Pass,
    format: StateFormat,
    layers: list[GlobalLayer],
    calls: list[int | None],
) -> Geometry:
    sample = State.parse(first.whole, format, Packing())

    def token_bytes(cells: Cells) -> list[int]:
        return [k[0].nbytes + v[0].nbytes for k, v in zip(cells.keys, cells.values, strict=True)]

    if sample.cells is not None:
        layer_bytes = token_bytes(sample.cells)
        sliding = sum(token_bytes(sample.sliding)) if sample.sliding else 0
        fixed = weights.window * sliding + len(sample.rest)
    else:  # The state is opaque, so only its size is known.
        layer_bytes = [max(1, (len(first.whole) - len(first.partial)) // _TOKENS)]
        fixed = (len(first.partial) - len(sample.header)) * max(1, weights.window // _TOKENS)
    return Geometry(
        type=cache_type,
        format=format,
        sample=sample,
        layers=layers,
        calls=calls,
        obstacle=None,
        skips_rows=first.skips_rows,
        layer_bytes=tuple(layer_bytes),
        window=weights.window,
        fixed_bytes=fixed,
    )


def _global_layers(
    first: _Pass, cells: Cells, caches: dict[tuple[bytes, bytes], int]
) -> list[GlobalLayer]:
    """Returns the layers whose rows are the state's, and adds each one's index to `caches`."""
    layers: list[GlobalLayer] = []
    for names, queries, output, params in first.attentions:
        if names is None or names in caches or (index := len(layers)) == len(cells.keys):
            continue
        keys, values = first.rows(names)
        if torch.equal(keys, cells.keys[index]) and torch.equal(values, cells.values[index]):
            caches[names], key_dim, value_dim = index, queries.shape[-1], output.shape[-1]
            heads = keys.shape[1] // key_dim
            layers.append(GlobalLayer(*names, heads, len(queries), key_dim, value_dim, params))
    return layers


def _attends_alike(geometry: Geometry, first: _Pass) -> bool:
    """Returns whether attention from the cells and the queries, as read, equals llama.cpp's."""
    cells = geometry.cells
    for index, attention in zip(geometry.calls, first.attentions, strict=True):
        if index is None:
            continue
        layer, queries = geometry.layers[index], attention.queries
        widths = layer.heads * layer.key_dim, layer.heads * layer.value_dim
        if queries.shape[1] != _TOKENS or widths != (
            len(cells.keys[index][0]),
            len(cells.values[index][0]),
        ):
            return False
        keys = geometry.vectors(index, cells.keys[index])
        values = geometry.vectors(index, cells.values[index], are_values=True)
        kv = DenseKV(keys, values, cells.positions.expand(layer.heads, -1))
        grouped = queries.unflatten(0, (layer.heads, -1))
        output = attention_weights(grouped, kv, attention.params) @ values[:, None]
        if differs(output.flatten(0, 1).transpose(0, 1), attention.output):
            return False
    return True


def _require_round_trip(weights: Weights, geometry: Geometry) -> None:
    """Writes a state for a context that is packed the other way, and reads it back."""
    spec = ContextSpec(
        cells=_TOKENS,
        batch_tokens=_TOKENS,
        type=geometry.type,
        flash_attention=False,
        slots=2,
        is_unified=False,
    )
    context, sample = LlamaContext(weights, spec, geometry.format), geometry.sample
    try:
        context.restore(1, sample)
    except torch.OutOfMemoryError as error:
        raise LayoutError("a sequence's state") from error
    cells = context.state(1).cells
    assert cells is not None
    written = [geometry.cells.positions, *geometry.cells.keys, *geometry.cells.values]
    if not all(map(torch.equal, written, [cells.positions, *cells.keys, *cells.values])):
        raise LayoutError("a sequence's state")


def _with_ropes(weights: Weights, geometry: Geometry, first: _Pass) -> list[GlobalLayer]:
    """Finds each layer's rotation, from the same token's keys at two positions."""
    distance = min(PROBE_DISTANCE, weights.file.setting("context_length") // 2)
    later, ropes = _Pass(weights, geometry.type, distance), candidate_ropes(first.frequencies)
    layers = []
    for index, layer in enumerate(geometry.layers):
        rows = [run.context.cache_rows(layer.key_cache, 1) for run in (first, later)]
        keys = geometry.vectors(index, torch.cat(rows)).transpose(0, 1)
        layers.append(layer._replace(rope=infer_rope(keys, ropes, distance)))
    return layers
