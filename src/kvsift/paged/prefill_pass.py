"""Attention for one sequence's prefill: each layer attends, observes its queries and evicts."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import DenseKV
from kvsift.cache.packed import PackedKV
from kvsift.cache.snapshot import Past
from kvsift.cache.spec import LayerSpec
from kvsift.eviction.evictor import Evictor, PrefilledLayer
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observer, QueryStats


class StopForwardError(Exception):
    """Stops a forward pass once the last layer's keys are stored, where its output is unused."""


class PrefillPass:
    """Copies what it needs of `past`, so a failure loses nothing."""

    def __init__(
        self, past: Past | None, policy: Policy, specs: list[LayerSpec], context: int | None = None
    ) -> None:
        self.first = self.position = len(past.ids) if past else 0
        self.shift = past.shift if past else 0
        self.layers: dict[int, PackedKV] = {}
        """Those that are whole, since more tokens or a replay are to come."""
        self.stats: list[QueryStats] = [{} for _ in specs]
        self.params: dict[int, AttentionParams] = {}
        self.evictor: Evictor | None = None
        self.tally: Tensor | None = None
        """[tokens]: if set, the attention that each position receives is added to it."""
        self.awaits_replay = False
        """Whether eviction is left to `evict_after_replay`."""
        self.wants_output = True
        """If not, the forward pass ends in `StopForwardError`."""
        self.replayed = past.replayed if past else ()
        self.replayed_until = past.prefilled if past and past.replayed else 0
        self.pinned = past.pinned if past else ()
        self.state = past.state if past else {}
        self._open: dict[int, PrefilledLayer] = {}  # Those that this forward pass still needs.
        self._calls, self._calls_in_a_pass = 0, sum(1 + spec.readers for spec in specs)
        self._past: Iterator[PackedKV] = past.layers if past else iter(())
        self._policy, self._specs, self._context = policy, specs, context
        self._observer = Observer.of(policy)
        self._positions: Tensor | None = None  # Of this forward pass.

    def end_with(
        self, ids: list[int], forget: range = range(0), whole: int | None = None, guide: int = 0
    ) -> Evictor:
        """Name the whole sequence, before its last forward pass. Until then nothing is evicted."""
        self.evictor = Evictor(
            ids,
            self._policy if whole is None else self._policy.first_stage(self._context),
            self._specs,
            shift=self.shift,
            forget=forget,
            first=self.first,
            whole=whole,
            guide=guide,
            context=self._context,
            pinned=self.pinned,
        )
        if self.evictor.scores:
            self.awaits_replay = "replayed" in self._policy.needs
        else:
            self._observer, self.stats = Observer(), [{} for _ in self._specs]
        return self.evictor

    @property
    def queries_wanted(self) -> int:
        """How many of the last tokens' queries it must see in every layer. 0 is all."""
        sums = self.tally is not None or "received" in self._observer.needs
        return 0 if sums else max(1, self._observer.window)

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        queries = query[0].unflatten(0, (key.shape[1], -1))  # [heads, group, new, dim]
        if own := self._open.get(layer):
            queries = queries.to(own.kv.keys.device)
            own.stats.update(self._observer.observe_reader(own.stats, queries, self._calls))
        else:
            own = self._open[layer] = self._extended(layer, queries, key, value, params)
        self._calls += 1
        end, is_last = self.position + key.shape[2], self._calls == self._calls_in_a_pass
        stops_here = is_last and not self.wants_output
        if not stops_here or "received" in own.stats:
            output = self._attend(queries, own.kv, own.params, own.stats.get("received"))
        del own
        # Layers close in order, and none before the last that reads it.
        if is_last or not any(self._specs[at].readers for at in self._open):
            for at in list(self._open):
                self._close(at, end)
        if is_last:
            self.position, self._calls = end, 0
        if stops_here:
            raise StopForwardError
        return output.flatten(1, 2)[None].to(query.device)

    def _extended(
        self, layer: int, queries: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> PrefilledLayer:
        heads, new = key.shape[1:3]
        if layer == 0 or self._positions is None or self._positions.device != key.device:
            span = self.position, self.position + new
            self._positions = torch.arange(*span, dtype=torch.int32, device=key.device)
        kv = DenseKV.of_new_tokens(key, value, self._positions, queries.dtype)
        counts = (new,) * heads
        if past := self.layers.pop(layer, None) or next(self._past, None):
            counts = tuple(new + held for held in past.counts)
            params = params._replace(padding=past.padding)
            kv = past.to(key.device).dense(queries.dtype).followed_by(kv)
        del past
        first, rope = self.position - self.shift, self._specs[layer].rope
        known = {name: own.to(key.device) for name, own in self.stats[layer].items()}
        stats = self._observer.observe(known, queries, kv.tokens, first, rope)
        return PrefilledLayer(kv, counts, params, stats)

    def _close(self, layer: int, end: int) -> None:
        own, evictor = self._open.pop(layer), self.evictor
        if evictor and end == len(evictor.ids) + evictor.guide and not self.awaits_replay:
            self.stats[layer] = {}
            evictor.add(layer, own)
        else:
            self.layers[layer] = PackedKV.of(own.kv, own.counts)
            self.stats[layer], self.params[layer] = own.stats, own.params

    def evict_after_replay(self) -> None:
        assert self.evictor is not None
        self.awaits_replay = False
        for layer in range(len(self._specs)):
            held, stats, self.stats[layer] = self.layers.pop(layer), self.stats[layer], {}
            whole = PrefilledLayer(held.dense(), held.counts, self.params[layer], stats)
            self.evictor.add(layer, whole)

    def _attend(
        self, queries: Tensor, kv: DenseKV, params: AttentionParams, received: Tensor | None
    ) -> Tensor:
        backend = backend_for(queries.device)
        if self.tally is None:
            return backend.prefill(queries, kv, params, received)
        fresh = torch.zeros_like(kv.positions, dtype=torch.float32)
        output = backend.prefill(queries, kv, params, fresh)
        positions, amounts = (own.flatten().to(self.tally.device) for own in (kv.positions, fresh))
        self.tally.index_add_(0, positions.clamp(min=0), amounts, alpha=1 / len(fresh))
        if received is not None:
            received += fresh
        return output
