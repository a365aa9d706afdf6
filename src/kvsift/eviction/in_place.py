"""Evicts inside another engine's KV cache, where every head holds the same number of tokens.

A place is an index into a sequence's cache, one per token. A cut packs what each head keeps into
the last places, and the engine may then free the earlier ones. Keys keep their rotation.

    before:  tttttttttttttttttttttttttttt
    after:   ................kkkkkkkkkkkk
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import PAD, DenseKV
from kvsift.cache.ranges import ranges
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.cache.transfer import to_device, to_host
from kvsift.eviction.evictor import Evictor, PrefilledLayer, can_cut_together
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observer, QueryStats
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorer import ScoreChecks, Scorer, Wrapper, is_built_in
from kvsift.eviction.scorers import TOVA, Random
from kvsift.eviction.selection import EqualHeads
from kvsift.eviction.unequal import Even


class SlotCache(Protocol):
    """An engine's KV cache. A slot holds one token's keys and values in every layer and head.

    The index tensors in one call broadcast to one shape, written [...].
    """

    def slots(self, rows: Tensor, places: Tensor) -> Tensor:
        """Returns the slot at each place. `rows` are the engine's numbers for its sequences."""

    def read(self, layer: int, slots: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
        """Returns copies of the keys and the values, each [..., dim]."""

    def write(self, layer: int, slots: Tensor, heads: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values, each [..., dim]."""


class CacheShape(NamedTuple):
    layers: int
    heads: int
    group: int
    """The query heads for each KV head."""
    dim: int
    dtype: torch.dtype

    def scoring_bytes(self, tokens: int, window: int) -> int:
        """Returns a bound on the memory that a built-in scorer needs to cut one head."""
        # Each token has its key and value, four float32 copies of a key, three of its attention
        # weights, and some indices.
        per_token = (2 * self.dtype.itemsize + 16) * self.dim + 12 * self.group * window + 128
        return tokens * per_token + 12 * self.group * window * self.dim


class PlannedCut(NamedTuple):
    length: int
    """The sequence's length when the cut is due, evicted tokens included."""
    evicted: int
    """How many leading places are free after it."""
    window: range
    """The positions of the queries that score it."""


class CutProgress:
    """Follows one sequence through its planned cuts."""

    def __init__(self, policy: Policy, cuts: Iterator[PlannedCut]) -> None:
        assert policy.scorer is not None
        # A scorer may plan unequal layers at some lengths only, so `Even` is always applied.
        self.scorer: Scorer = Even(policy.scorer)
        self.policy, self._cuts = replace(policy, scorer=self.scorer), cuts
        self.last, self.due = PlannedCut(0, 0, range(0)), next(cuts, None)

    def advance(self) -> None:
        assert self.due is not None
        self.last, self.due = self.due, next(self._cuts, None)


class Span(NamedTuple):
    """One sequence's share of a forward pass."""

    sequence: CutProgress
    row: int
    tokens: range
    """The indices of its tokens in the pass."""
    length: int
    """The sequence's length after the pass."""

    @property
    def held(self) -> int:
        return self.length - self.sequence.last.evicted


class InPlaceCutter:
    """Remembers the queries that cuts need, and makes the cuts that are due after each pass.

    A cut takes one layer at a time, and as many sequences or heads as fit in `workspace` bytes.
    """

    specs: list[LayerSpec]
    params: list[AttentionParams]
    """The engine sets both, for each layer, before the first pass that has spans."""

    def __init__(
        self,
        cache: SlotCache,
        shape: CacheShape,
        device: torch.device,
        slots: int,
        workspace: int,
        queries: int,
    ) -> None:
        """Allocates positions for `slots` cache slots, and room for `queries` tokens' queries."""
        self._cache, self._shape, self._device, self._workspace = cache, shape, device, workspace
        self._spans: list[Span] = []
        self._copies: Tensor | None = None  # [2, count]: indices in the pass, and in `_queries`
        self._entries: dict[CutProgress, list[int]] = {}
        # Query statistics can be as large as the keys, so they stay on the host.
        self._stats: dict[CutProgress, dict[int, QueryStats]] = {}
        layers, heads, group, dim, dtype = shape
        self._positions = torch.empty(layers, slots, heads, dtype=torch.int32, device=device)
        self._queries = torch.empty(layers, queries, heads, group, dim, dtype=dtype, device=device)
        self._free_entries = list(range(queries))  # An entry is one token's index in `_queries`.

    def forget(self, sequence: CutProgress) -> None:
        """Drops the queries that were remembered for the sequence's next cut."""
        self._free_entries += self._entries.pop(sequence, ())
        self._stats.pop(sequence, None)

    def begin_pass(self, spans: list[Span]) -> None:
        self._spans, tokens, entries = [], list[int](), list[int]()
        for span in spans:
            due, start = span.sequence.due, span.length - len(span.tokens)
            if due is None:
                continue
            in_window = span.tokens[max(0, due.window.start - start) :]
            if in_window or span.length == due.length or span.sequence.scorer.needs:
                self._spans.append(span)
                taken = [self._free_entries.pop() for _ in in_window]
                self._entries.setdefault(span.sequence, []).extend(taken)
                tokens += in_window
                entries += taken
        self._copies = to_device([tokens, entries], self._device) if tokens else None

    def observe(self, first_layer: int, queries: Tensor) -> None:
        """Takes [layers, tokens, query heads, dim] queries, once their keys are in the cache."""
        if not self._spans:
            return
        queries = queries.unflatten(2, (self._shape.heads, -1))
        if self._copies is not None:
            tokens, entries = self._copies
            self._queries[first_layer : first_layer + len(queries), entries] = queries[:, tokens]
        for span in self._spans:
            if span.sequence.scorer.needs:
                span_queries = queries[:, span.tokens.start : span.tokens.stop].movedim(1, 3)
                for layer, layer_queries in enumerate(span_queries, first_layer):
                    self._add_to_stats(span, layer, layer_queries)

    def end_pass(self) -> None:
        """Makes every cut that is due, with a single wait for the device."""
        spans, self._spans = self._spans, []
        spans = [s for s in spans if s.sequence.due and s.sequence.due.length == s.length]
        checks = [self._cut(batch, heads) for batch, heads in self._batches(spans)]
        for check, results in zip(checks, to_host([c.results() for c in checks]), strict=True):
            check.verify(results)
        for span in spans:
            self.forget(span.sequence)
            span.sequence.advance()

    def _batches(self, spans: list[Span]) -> Iterator[tuple[list[Span], range]]:
        """Yields (spans, heads) batches that fit the workspace. The longest span leads each."""
        groups: dict[object, list[Span]] = defaultdict(list)
        for span in sorted(spans, key=lambda span: -span.held):
            sequence = span.sequence
            stacks = can_cut_together(sequence.policy) and not sequence.scorer.needs
            key = (sequence.scorer, len(self._entries[sequence])) if stacks else sequence
            groups[key].append(span)
        heads = range(self._shape.heads)
        for group in groups.values():
            window = len(self._entries[group[0].sequence])
            while group:
                fitting = self._workspace // self._shape.scoring_bytes(group[0].held, window)
                rows = max(1, fitting // len(heads))
                step = max(1, fitting) if splits_heads(group[0].sequence.scorer) else len(heads)
                for first in heads[::step]:
                    yield group[:rows], heads[first : first + step]
                group = group[rows:]

    def _cut(self, batch: list[Span], heads: range) -> ScoreChecks:
        part, sequence = slice(heads.start, heads.stop), batch[0].sequence
        kept = [span.length - span.sequence.due.evicted for span in batch if span.sequence.due]
        evictor = Evictor(
            CutSchedule(sequence.policy),
            [_for_heads(spec, part) for spec in self.specs],
            [Snapshot([0] * span.length, span.length, []) for span in batch],
            kept,
        )
        selection = evictor.selection
        assert isinstance(selection, EqualHeads)
        held = _HeldTokens(self._cache, self._positions, batch, heads)
        entries = to_device([self._entries[span.sequence] for span in batch], self._device)
        # A sequence that keeps fewer tokens than the others has padding before them.
        counts, width = np.repeat(kept, len(heads)), max(kept)
        real = ranges(np.arange(1, len(counts) + 1) * width - counts, counts)
        sources = to_device(real, self._device)
        slots = held.slots[:, -width:].flatten()[sources]
        slot_heads = held.heads.flatten()[sources // width]

        def cut_layer(layer: int, params: AttentionParams) -> None:
            stats = self._stats_for_cut(batch[0], layer, part)
            stats["window"] = self._queries[layer, entries, part].movedim(1, 3).flatten(0, 1)
            if params.sinks is not None:
                sinks = params.sinks.view(self._shape.heads, -1)[part].flatten()
                params = params._replace(sinks=sinks.tile(len(batch)))
            params = params._replace(padding=held.padding)
            evictor.add(layer, PrefilledLayer(held.read(layer), held.counts, params, stats))
            keys, values, positions = (t.flatten(0, 1)[sources] for t in selection.pop_layer())
            self._cache.write(layer, slots, slot_heads, keys, values)
            self._positions[layer, slots, slot_heads] = positions

        for layer, params in enumerate(self.params):
            cut_layer(layer, params)
        return selection.checks

    def _add_to_stats(self, span: Span, layer: int, queries: Tensor) -> None:
        """Adds [heads, group, new, dim] queries to the totals that the span's scorer needs."""
        new, observer = len(span.tokens), Observer(0, span.sequence.scorer.needs)
        stats = observer.observe({}, queries, new, span.length - new, self.specs[layer].rope)
        if "received" in stats:
            stats["received"] = self._received(span, layer, queries)
        totals = self._stats.setdefault(span.sequence, {}).setdefault(layer, {})
        for name, tensor in stats.items():
            total, earlier = tensor.cpu(), totals.get(name)
            if earlier is not None and name == "queries":
                total = torch.cat([earlier, total], dim=1)
            elif earlier is not None:
                total[:, : earlier.shape[1]] += earlier
            totals[name] = total

    def _received(self, span: Span, layer: int, queries: Tensor) -> Tensor:
        """Returns [heads, tokens]: the attention that each held token gets from `queries`."""
        kv = _HeldTokens(self._cache, self._positions, [span], range(len(queries))).read(layer)
        received = queries.new_zeros(kv.positions.shape, dtype=torch.float32)
        spare = self._workspace - kv.keys.nbytes - kv.values.nbytes
        stop, attend = kv.tokens - len(span.tokens), backend_for(self._device).prefill
        for block in queries.split(max(1, spare // (16 * self._shape.group * kv.tokens)), dim=2):
            stop += block.shape[2]
            attend(block, kv.span(0, stop), self.params[layer], received[:, :stop])
        return received

    def _stats_for_cut(self, span: Span, layer: int, heads: slice) -> QueryStats:
        totals = self._stats.get(span.sequence, {}).get(layer, {})
        stats = {name: total[heads].to(self._device) for name, total in totals.items()}
        if "queries" in stats:  # Tokens from before the last cut count as zeros.
            missing = span.held - stats["queries"].shape[1]
            stats["queries"] = F.pad(stats["queries"], (0, 0, missing, 0))
        return stats


def splits_heads(scorer: Scorer) -> bool:
    """Returns whether the scorer keeps the same tokens when given only some of a layer's heads."""
    if not is_built_in(scorer) or isinstance(scorer, TOVA | Random):
        return False
    return not isinstance(scorer, Wrapper) or splits_heads(scorer.base)


class _HeldTokens:
    """Reads some heads of several sequences as one layer, [sequences * heads, tokens]."""

    def __init__(
        self, cache: SlotCache, positions: Tensor, batch: list[Span], heads: range
    ) -> None:
        self._cache, self._stored_positions, device = cache, positions, positions.device
        self.counts = tuple(span.held for span in batch for _ in heads)
        longest = max(self.counts)
        self.padding = tuple(longest - n for n in self.counts) if min(self.counts) < longest else ()
        table = [
            (span.row, head, span.sequence.last.evicted, span.sequence.last.length, span.length)
            for span in batch
            for head in heads
        ]
        rows, self.heads, firsts, last_cuts, lengths = to_device(table, device).split(1, dim=1)
        places = lengths + torch.arange(-longest, 0, device=device)
        self.slots, self._is_padding = cache.slots(rows, places.maximum(firsts)), places < firsts
        # A token that no cut has moved is at the place that equals its position.
        self._is_moved = (places < last_cuts) & ~self._is_padding
        self._places = places.int().masked_fill_(self._is_padding, PAD)

    def read(self, layer: int) -> DenseKV:
        keys, values = self._cache.read(layer, self.slots, self.heads)
        if self.padding:
            for tensor in keys, values:
                tensor.masked_fill_(self._is_padding[..., None], 0)
        stored = self._stored_positions[layer, self.slots, self.heads]
        return DenseKV(keys, values, stored.where(self._is_moved, self._places))


def _for_heads(spec: LayerSpec, heads: slice) -> LayerSpec:
    return replace(spec, heads=heads.stop - heads.start, copying=lambda: spec.copying()[heads])
