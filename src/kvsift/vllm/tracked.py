"""One request in a worker: the queries that its next cut needs, and that cut."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import DenseKV
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.eviction.budget import Budget
from kvsift.eviction.evictor import Evictor, PrefilledLayer, finish_all
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observer, QueryStats
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.unequal import Even
from kvsift.vllm.cuts import CutPlan


class PagedLayer(NamedTuple):
    spec: LayerSpec
    params: AttentionParams
    cache: Callable[[], Tensor]
    """Gives [blocks, heads, block, key and value]."""

    def read(self, blocks: Tensor, positions: Tensor) -> DenseKV:
        """The first slots of these blocks, whose [heads, tokens] positions are given."""
        slots = self.cache()[blocks].transpose(0, 1).flatten(1, 2)[:, : positions.shape[1]]
        keys, values = slots.split([self.spec.key_dim, self.spec.value_dim], dim=-1)
        return DenseKV(keys.contiguous(), values.contiguous(), positions)

    def write(self, blocks: Tensor, kv: DenseKV) -> None:
        size, slots = self.cache().shape[2], torch.arange(kv.tokens, device=blocks.device)
        joined = torch.cat([kv.keys, kv.values], dim=-1).transpose(0, 1)
        self.cache()[blocks[slots // size], :, slots % size] = joined


class Tracked:
    def __init__(self, plan: CutPlan, layers: list[PagedLayer]) -> None:
        self._layers, self._block, self._cuts = layers, plan.block, plan.cuts()
        self.due = next(self._cuts, None)
        self.evicted = 0
        assert plan.policy.scorer is not None
        scorer = self._scorer = Even(plan.policy.scorer)  # Whatever it plans for these lengths.
        self._window: list[Tensor] = []  # Each is [layers, query heads, dim]
        self._observer, self._stats = Observer(0, scorer.needs), [QueryStats() for _ in layers]
        self._kept: list[Tensor] = []  # For each layer, [heads, tokens] positions.
        self._cut_at = 0

    @property
    def sums_queries(self) -> bool:
        """Whether its scorer needs all of them, and not only the last."""
        return self.due is not None and bool(self._observer.needs)

    def wanted_of(self, start: int, stop: int) -> int:
        """How many of the last of these tokens lie in the next cut's window."""
        first = max(self.due.since, self.due.at - self._scorer.window) if self.due else stop
        return max(0, stop - max(start, first))

    def remember(self, queries: Tensor) -> None:
        """queries is [tokens, layers, query heads, dim]."""
        self._window += queries.unbind()

    def add_up(self, layer: int, queries: Tensor, stop: int, table: Tensor) -> None:
        """queries is [tokens, query heads, dim], and ends at `stop`. table lists its blocks."""
        own = self._layers[layer]
        grouped = queries.transpose(0, 1).unflatten(0, (own.spec.heads, -1))
        stats = self._observer.observe(
            self._stats[layer], grouped, stop, stop - len(queries), own.spec.rope
        )
        if "received" in stats:
            kv = self._held(layer, stop, table)
            backend_for(queries.device).prefill(grouped, kv, own.params, stats["received"])
        self._stats[layer] = stats

    def cut(self, table: Tensor) -> None:
        assert self.due is not None
        (at, evicted, _), specs = self.due, [own.spec for own in self._layers]
        evictor = Evictor(
            CutSchedule(Policy(self._scorer, Budget.parse(1))),
            specs,
            [Snapshot([0] * at, at, [])],
            [at - evicted],
        )
        window = torch.stack(self._window, dim=2) if self._window else None
        for index, own in enumerate(self._layers):
            kv, stats = self._held(index, at, table), self._stats[index]
            if window is not None:
                stats = stats | {"window": window[index].unflatten(0, (own.spec.heads, -1))}
            evictor.add(index, PrefilledLayer(kv, (kv.tokens,) * own.spec.heads, own.params, stats))
        kept = [layer.dense() for layer in finish_all([evictor])[0].layers]
        self.evicted, self._cut_at, self.due = evicted, at, next(self._cuts, None)
        for own, kv in zip(self._layers, kept, strict=True):
            own.write(self._blocks(at, table), kv)
        self._kept = [kv.positions.clone() for kv in kept] if self.due else []
        self._window.clear()
        self._stats = [QueryStats() for _ in self._layers]

    def _blocks(self, stop: int, table: Tensor) -> Tensor:
        return table[self.evicted // self._block : -(-stop // self._block)].long()

    def _held(self, layer: int, stop: int, table: Tensor) -> DenseKV:
        own = self._layers[layer]
        later = torch.arange(self._cut_at, stop, dtype=torch.int32, device=table.device)
        positions = torch.cat([*self._kept[layer : layer + 1], later.expand(own.spec.heads, -1)], 1)
        return own.read(self._blocks(stop, table), positions)
