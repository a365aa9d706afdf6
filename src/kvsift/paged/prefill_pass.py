"""The attention of a prefill, in which each layer attends, observes its queries and evicts."""

import copy
from typing import Self

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.attention.stored import attend_to_segments
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.engine.sequence import Sequence
from kvsift.eviction.evictor import Evictor, PrefilledLayer
from kvsift.eviction.query_stats import Observer, QueryStats
from kvsift.models.free_memory import trim_heap
from kvsift.models.runner import Output
from kvsift.models.tuning import mkl_skips_avx512
from kvsift.store.uncut import UncutKV

_LAYERS_BETWEEN_TRIMS = 8  # Each trim makes the next layer fault its working memory in again.


class StopForwardError(Exception):
    """Stops a forward pass whose output is unused, once the last layer's keys are stored."""


class PrefillPass:
    """A sequence in the middle of its prefill, and the attention handler of its forward passes.

    It copies what it needs of `past`, so a failure loses nothing.
    """

    def __init__(self, past: Snapshot | None, observer: Observer, specs: list[LayerSpec]) -> None:
        self.past = past = past or Snapshot([], 0, [])
        self.position = len(past.ids)
        """How many tokens have been prefilled so far, including those of `past`."""
        self.shift, self.pinned, self.recurrent = past.shift, past.pinned, past.state
        self.layers: dict[int, PackedKV] = {}
        """The layers that are held uncut, because more tokens or a replay will follow."""
        self.stats: list[QueryStats] = [{} for _ in specs]
        self.evictor: Evictor | None = None
        self.tally: Tensor | None = None
        """[tokens]: if set, the attention that each position receives is added to it."""
        self.awaits_replay = False
        """Whether the layers stay uncut until a replay has run and `evict_with` is called."""
        self.uncut: UncutKV | None = None
        """If set, it gets each layer's keys and values for the first `uncut_tokens`."""
        self.uncut_tokens = 0
        self.wants_output = True
        """If not set, the forward pass ends in `StopForwardError`."""
        self.trims_heap = False
        """If set, the holes that each layer's copies leave in the heap go back to the system."""
        self._params: dict[int, AttentionParams] = {}
        self._open: dict[int, PrefilledLayer] = {}  # This forward pass still reads these layers.
        self._calls, self._calls_in_a_pass = 0, sum(1 + spec.readers for spec in specs)
        self._past_layers, self._observer, self._specs = past.drain(), observer, specs

    def snapshot(self, ids: list[int]) -> Snapshot:
        """Returns the sequence as an `Evictor` takes it, with no layers yet."""
        return Snapshot(ids, len(ids), [], self.shift, pinned=self.pinned, state=self.recurrent)

    def end_with(self, evictor: Evictor) -> None:
        """Sets the evictor that the last forward pass feeds. Until then nothing is evicted."""
        self.evictor = evictor
        if evictor.scores:
            self.awaits_replay = "replayed" in evictor.policy.needs
        else:
            self._observer, self.stats = Observer(), [{} for _ in self._specs]

    def evict_with(self, evictors: list[Evictor]) -> None:
        """Passes each uncut layer to all the evictors, which share its attention weights."""
        for index in range(len(self._specs)):
            held, stats, self.stats[index] = self.layers.pop(index), self.stats[index], {}
            layer = PrefilledLayer(held.dense(), held.counts, self._params[index], stats)
            for evictor in evictors:
                evictor.add(index, layer)

    def fork(self) -> Self:
        """Returns a copy with the same tensors, which later passes replace but never modify."""
        fork = copy.copy(self)
        fork.layers, fork.stats = dict(self.layers), list(self.stats)
        vars(fork).update(_params=dict(self._params), _open={})
        return fork

    @property
    def queries_wanted(self) -> int:
        """How many of the last tokens' queries every layer must compute. 0 means all."""
        needs_all = self.tally is not None or "received" in self._observer.needs
        return 0 if needs_all else max(1, self._observer.window)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        queries = query[0].unflatten(0, (key.shape[1], -1))  # [heads, group, new, dim]
        if held := self._open.get(layer):
            queries = queries.to(held.kv.keys.device)
            held.stats.update(self._observer.observe_reader(held.stats, queries, self._calls))
        else:
            held = self._open[layer] = self._extended(layer, queries, key, value, params)
        self._calls += 1
        end, is_last = self.position + key.shape[2], self._calls == self._calls_in_a_pass
        stops_here = is_last and not self.wants_output
        if not stops_here or "received" in held.stats:
            output = self._attend(queries, held)
        del held
        # Layers close in order, and none closes before the last layer that reads its keys.
        if is_last or not any(self._specs[index].readers for index in self._open):
            for index in list(self._open):
                self._close(index, end)
        # This counts back from the last layer, after which the kept tokens are copied.
        if self.trims_heap and (self._calls_in_a_pass - self._calls) % _LAYERS_BETWEEN_TRIMS == 0:
            trim_heap()
        if is_last:
            self.position, self._calls = end, 0
        if stops_here:
            raise StopForwardError
        return output.flatten(1, 2)[None].to(query.device)

    def _positions(self, key: Tensor) -> Tensor | int:
        """Returns the first new token's position, or every one's as [heads, new]."""
        return self.position

    def _extended(
        self, layer: int, queries: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> PrefilledLayer:
        """Returns the layer with the new tokens appended, and their queries observed."""
        heads, new = key.shape[1:3]
        kv = DenseKV.of_new_tokens(key, value, self._positions(key), queries.dtype)
        counts = (new,) * heads
        past = self.layers.pop(layer, None)
        if past is None and self.past.joined is not None:
            kv = self.past.joined(layer, kv)
            counts = (kv.tokens,) * heads
        elif past := past or next(self._past_layers, None):
            counts = tuple(new + count for count in past.counts)
            params = params._replace(padding=past.padding)
            kv = past.to(key.device).dense(queries.dtype).followed_by(kv)
        del past
        if self.uncut is not None:
            guide = max(0, self.position + new - self.uncut_tokens)
            self.uncut.record(
                layer, *kv.span(0, kv.tokens - guide)[:2], self.position + new - guide
            )
        first, rope = self.position - self.shift, self._specs[layer].rope
        stats = self._observer.observe(self.stats[layer], queries, kv.tokens, first, rope)
        return PrefilledLayer(kv, counts, params, stats)

    def _close(self, index: int, end: int) -> None:
        """Evicts from the layer if this is the last forward pass, or else holds it uncut."""
        layer, evictor = self._open.pop(index), self.evictor
        if evictor and end == len(evictor.rows[0].ids) + evictor.guide and not self.awaits_replay:
            self.stats[index] = {}
            evictor.add(index, layer)
        else:
            self.layers[index] = PackedKV.of(layer.kv, layer.counts)
            self.stats[index], self._params[index] = layer.stats, layer.params

    def _attend(self, queries: Tensor, layer: PrefilledLayer) -> Tensor:
        backend, kv, received = backend_for(queries.device), layer.kv, layer.stats.get("received")
        if self.tally is None:
            # After a stored prefix, nearly all the work is attention from a few tokens to many.
            may_use_kernel = (
                self.past.joined and received is None and 2 * queries.shape[2] < kv.tokens
            )
            if may_use_kernel and mkl_skips_avx512():
                output = attend_to_segments(queries, kv.keys, kv.values, layer.params)
                if output is not None:
                    return output
            return backend.prefill(queries, kv, layer.params, received)
        weights = torch.zeros_like(kv.positions, dtype=torch.float32)
        output = backend.prefill(queries, kv, layer.params, weights)
        positions, amounts = (t.flatten().to(self.tally.device) for t in (kv.positions, weights))
        self.tally.index_add_(0, positions.clamp(min=0), amounts, alpha=1 / len(weights))
        if received is not None:
            received += weights
        return output


class PartialSequence(Sequence):
    """The sequence of a partial prompt. Its layers are uncut, and lie outside the block pool."""

    def __init__(self, ids: list[int], state: PrefillPass, output: Output) -> None:
        self._ids, self._states, self.output = ids, [state], output
        self.origin: PartialSequence | None = None
        """The sequence that this one was forked from."""

    @property
    def ids(self) -> list[int]:
        return self._ids

    @property
    def nbytes(self) -> int:
        layers = self._states[0].layers.values()
        return sum(part.nbytes for layer in layers for part in layer.slots.tensors)

    def take_state(self) -> PrefillPass:
        """Hands the state over, so that its layers are freed as the prefill replaces them."""
        return self._states.pop()

    def fork(self) -> "PartialSequence":
        fork = PartialSequence(self._ids, self._states[0].fork(), self.output)
        fork.origin = self
        return fork

    def become_a_view_of(self, longer: PrefillPass, length: int) -> None:
        """Swaps its layers for views of a fork's, to save memory, if the fork is <= 25% longer."""
        if 4 * (added := length - self.length) <= self.length:
            views = {index: layer.without_last(added) for index, layer in longer.layers.items()}
            self._states[0].layers = views
