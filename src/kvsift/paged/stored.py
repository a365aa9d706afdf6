"""Runs the paged engine's forward passes over a cache in the store, one layer at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.attention.stored import MappedSegments, attend_to_segments
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.snapshot import RecurrentState, Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.cache.transfer import upload
from kvsift.store.segments import SEGMENT_TOKENS, LayerShape, SegmentLayout, whole_segments
from kvsift.store.uncut import UncutKV


def layout_of(specs: list[LayerSpec]) -> SegmentLayout:
    return SegmentLayout(LayerShape(s.heads, s.key_dim, s.value_dim, s.dtype) for s in specs)


def read_layer(
    uncut: UncutKV, layer: int, spec: LayerSpec, stop: int, *tail: Tensor, queries: int = 0
) -> DenseKV:
    """Copies a layer's segments up to position `stop`, and then any `tail` of keys and values.

    A sliding layer leaves out what the first query cannot see. That is the tail's first, or if
    `queries` is given, the one that many tokens before `stop`.
    """
    first, device = max(0, stop - queries), spec.device
    start = whole_segments(first - spec.reachable(first))
    stored, tokens = stop - start, stop - start + (tail[0].shape[1] if tail else 0)
    dtype, is_pinned = uncut.layout.layers[layer].dtype, device.type == "cuda"
    parts = [
        torch.empty(spec.heads, tokens, dim, dtype=dtype, device="cpu", pin_memory=is_pinned)
        for dim in (spec.key_dim, spec.value_dim)
    ]
    uncut.read_into(layer, start, *(part[:, :stored] for part in parts))
    keys, values = (upload(part, device) for part in parts)
    if tail:
        keys[:, stored:], values[:, stored:] = tail
    return DenseKV.of_new_tokens(keys[None], values[None], start, dtype)


def recalled(
    uncut: UncutKV, specs: list[LayerSpec], ids: list[int], state: RecurrentState
) -> Snapshot:
    """Returns the stored prefix `ids`, as a sequence that has never been cut."""
    uncut = uncut.fork()

    def layers() -> Iterator[PackedKV]:
        for layer, spec in enumerate(specs):
            yield PackedKV.of(read_layer(uncut, layer, spec, len(ids)))

    def joined(layer: int, new: DenseKV) -> DenseKV:
        return read_layer(uncut, layer, specs[layer], len(ids), new.keys, new.values)

    return Snapshot(ids, 0, [], state=state, lazy_layers=layers(), joined=joined)


class StoredPass:
    """The attention handler of one forward pass that continues the first `start` uncut tokens.

    It passes each layer's keys and values after the segments, new ones included, to `on_layer`,
    and its [heads, group, new, dim] queries to `on_queries`.
    """

    def __init__(
        self,
        uncut: UncutKV,
        specs: list[LayerSpec],
        start: int,
        on_layer: Callable[[int, Tensor, Tensor], None],
        on_queries: Callable[[int, Tensor, AttentionParams], None] = lambda *_: None,
    ) -> None:
        self._uncut, self._specs = uncut.fork(), specs
        self._on_layer, self._on_queries = on_layer, on_queries
        self._stored = min(start, uncut.stored_tokens)
        self._has_tails = self._stored < start
        self._mapped = MappedSegments(
            uncut.layout, uncut.segments[: self._stored // SEGMENT_TOKENS]
        )
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}  # Later layers read these too.

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        spec = self._specs[layer]
        queries = query[0].unflatten(0, (key.shape[1], -1)).to(spec.device)
        if (tail := self._shared.get(layer)) is None:
            keys, values = key[0].to(queries.dtype), value[0].to(queries.dtype)
            if self._has_tails:
                # It is popped from the fork, so that the old tail is freed as the new one is made.
                earlier = self._uncut.tails.pop(layer)
                keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
            self._on_layer(layer, *(tail := (keys, values)))
            if spec.readers:
                self._shared[layer] = tail
            self._on_queries(layer, queries, params)
        is_few = queries.shape[2] <= SEGMENT_TOKENS
        output = attend_to_segments(queries, *tail, params, self._mapped, layer) if is_few else None
        if output is None:
            kv = read_layer(self._uncut, layer, spec, self._stored, *tail)
            output = backend_for(spec.device).prefill(queries, kv, params)
        return output.flatten(1, 2)[None].to(query.device)
