"""The rows that a reader has read, behind one interface: in a kvsift cache, or the model's own."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from kvsift.cache.manager import Store
from kvsift.cache.sequence import Row
from kvsift.engine.engine import Engine
from kvsift.engine.prompt import Prompt, PromptBuilder
from kvsift.engine.stock import Stock, StockReading, StockRow
from kvsift.eviction.policy import Policy
from kvsift.integrations.transformers.cache import Cache, Stats
from kvsift.integrations.transformers.generate_hooks import opened, unwrap
from kvsift.models.generating import continuation, plain_search
from kvsift.models.prompts import Prompts
from kvsift.models.runner import CACHE_ARGUMENT
from kvsift.models.running import running
from kvsift.models.support import CannotEvictError, Context

Follow = Callable[[int, list[int]], Tensor]
"""A row and some tokens to follow it -> [tokens, vocabulary]: the logits after each."""


class Held(NamedTuple):
    """One row, once its prompt is read and cut."""

    ids: list[int]
    kept_tokens: int
    cache_bytes: int
    full_cache_bytes: int


class Batch(Protocol):
    model: Any
    context: Context

    def fork(self) -> "Batch":
        """Another batch, whose `read` goes on from these rows and leaves them as they are."""

    def open(self) -> AbstractContextManager[object]:
        """`read`, `step` and `search` work within this."""

    def read(self, drafts: Sequence[PromptBuilder]) -> Tensor:
        """Hold these prompts from now on. Returns [rows, vocabulary] logits."""

    def step(self, tokens: Tensor) -> Tensor:
        """[rows, 1] -> [rows, vocabulary]"""

    def search(self, logits: Tensor, stops: list[int], **options: Any) -> list[list[int]]:
        """Each row's new tokens by the model's `generate`, given what `read` returned."""

    def follower(self) -> Follow:
        """Tries continuations of the rows as they are now, whatever becomes of them."""

    def held(self) -> list[Held]: ...

    def stats(self) -> Stats: ...

    def warmup(self) -> tuple[float, int]:
        """The seconds and the steps spent compiling so far."""


def empty_batch(
    model: Any, policy: Policy, compile: bool, evicts: bool, prompts: Prompts | None = None
) -> Batch:
    """A policy that replays the text needs `prompts`."""
    try:
        with opened(model) as engine:
            cache = engine.new_cache(policy, compile)
    except CannotEvictError as error:
        if evicts:
            raise
        if compile:
            warnings.warn(f"This model decodes uncompiled, because {error}", stacklevel=3)
        return StockBatch(Stock(unwrap(model)), [])
    cache._prompts = prompts
    return SiftedBatch(cache)


class SiftedBatch:
    engine: Engine
    """While it is open."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.model: Any = cache._model
        self.context = cache._context

    def fork(self) -> "SiftedBatch":
        return SiftedBatch(copy.copy(self.cache))  # Reading builds new storage.

    @contextmanager
    def open(self) -> Iterator[None]:
        with opened(self.model) as self.engine:
            yield

    def read(self, drafts: Sequence[PromptBuilder]) -> Tensor:
        return _last_logits(self.engine.read_drafts(self.cache, drafts))

    def step(self, tokens: Tensor) -> Tensor:
        if self.engine.can_step(self.cache):
            return self.engine.step(self.cache, tokens).logits[:, -1]
        return _last_logits(self.engine.append(self.cache, tokens.tolist()))

    def search(self, logits: Tensor, stops: list[int], **options: Any) -> list[list[int]]:
        prompts, device = [row.ids for row in self.held()], self.engine.device
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=device)
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in prompts]
        self.cache._first_logits = logits
        options |= {CACHE_ARGUMENT: self.cache, "attention_mask": ids.new_tensor(mask)}
        return self.model.generate(ids, **plain_search(stops), **options)[:, width:].tolist()

    def hold(self, rows: Sequence[Row]) -> None:
        """In place of `read`, for rows that were read elsewhere. It empties them."""
        self.cache._store = Store(rows)

    def follower(self) -> Follow:
        store, uncut = self.cache._store, Policy.of("full", 1)
        rows = [store.row(index) for index in range(len(store.seen))]

        def follow(row: int, tokens: list[int]) -> Tensor:
            prompt = Prompt(rows[row].ids + tokens, uncut)
            return self.engine.go_on(self.cache, rows[row], prompt, len(tokens))[1].logits[0]

        return follow

    def held(self) -> list[Held]:
        store = self.cache._store
        return [
            Held(
                row.ids,
                round(store.held(index)),
                sum(layer.kv_bytes for layer in row.layers),
                self.cache._full_bytes(len(row.ids)),
            )
            for index, row in enumerate(map(store.row, range(len(store.seen))))
        ]

    def stats(self) -> Stats:
        return self.cache.stats()

    def warmup(self) -> tuple[float, int]:
        compiler = self.cache._compiler
        return (compiler.warmup_s, compiler.warmup_steps) if compiler else (0.0, 0)


class StockBatch:
    """Each row has its own cache and takes its own step, so nothing is padded."""

    def __init__(self, stock: Stock, rows: list[StockRow]) -> None:
        self.model, self.context = stock.model, stock.context
        self._stock, self._rows = stock, rows

    def fork(self) -> "StockBatch":
        return StockBatch(self._stock, self._rows)

    def open(self) -> AbstractContextManager[object]:
        return nullcontext()

    def read(self, drafts: Sequence[PromptBuilder]) -> Tensor:
        results = []
        with self._stock.reading():
            for draft in drafts:
                reading = StockReading(self._stock, self._rows)
                results.append(reading.finish(draft(reading.prefill_start)))
        return self._hold(results)

    def step(self, tokens: Tensor) -> Tensor:
        pairs = zip(self._rows, tokens.tolist(), strict=True)
        with running(self.model):
            return self._hold([self._stock.run(row, row.ids + new) for row, new in pairs])

    def search(self, logits: Tensor, stops: list[int], **options: Any) -> list[list[int]]:
        # Not every kind of cache can be copied out to beams, so the prompt is read again.
        return [continuation(self.model, row.ids, stops, **options) for row in self._rows]

    def follower(self) -> Follow:
        rows, stock = copy.deepcopy(self._rows), self._stock

        def follow(row: int, tokens: list[int]) -> Tensor:
            ids = rows[row].ids + tokens
            past = copy.deepcopy(rows[row]) if stock.leads_to(rows[row], ids) else StockRow([])
            with stock.reading():
                return stock.run(past, ids, len(tokens))[1].logits[0, -len(tokens) :]

        return follow

    def held(self) -> list[Held]:
        return [_stock_held(row) for row in self._rows]

    def stats(self) -> Stats:
        rows = self.held()
        size = sum(row.cache_bytes for row in rows)
        return Stats(
            seen_tokens=tuple(len(row.ids) for row in rows),
            kept_tokens=tuple(row.kept_tokens for row in rows),
            cache_bytes=size,
            position_bytes=0,
            full_cache_bytes=size,
            compiled=False,
            warmup_s=0.0,
        )

    def warmup(self) -> tuple[float, int]:
        return 0.0, 0

    def _hold(self, results: list[tuple[StockRow, Any]]) -> Tensor:
        self._rows = [row for row, _ in results]
        return _last_logits([output for _, output in results])


def _last_logits(outputs: list[Any]) -> Tensor:
    return torch.cat([output.logits[:, -1] for output in outputs])


def _stock_held(row: StockRow) -> Held:
    pairs = [
        (layer.keys, layer.values)
        for layer in getattr(row.cache, "layers", ())
        if isinstance(getattr(layer, "keys", None), Tensor) and layer.keys.numel()
    ]
    size = sum(keys.nbytes + values.nbytes for keys, values in pairs)
    return Held(row.ids, round(fmean([keys.shape[-2] for keys, _ in pairs] or [0])), size, size)
