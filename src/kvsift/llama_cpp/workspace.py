"""A watched context that holds one sequence while it is prefilled and cut."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvsift.cache.layer import DenseKV
from kvsift.engine.engine import Pause
from kvsift.llama_cpp.context import BATCH_TOKENS, ContextSpec, Token
from kvsift.llama_cpp.layouts import LayoutError, Node, State
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.sequence import LlamaSequence

TILE = 64  # On a CPU, flash attention is several times slower for fewer queries than this.
_LOGIT_ROWS = 128  # Every token's logits are taken this many at a time, to bound memory.


class Attended(NamedTuple):
    """One attention of a forward pass, over a global layer's cache."""

    layer: int
    queries: Tensor  # [heads, group, new, dim]
    first: int
    """The position of the first query."""
    reader: int
    """0 in the layer that owns the cache. Later layers that share it have other numbers."""

    @property
    def stop(self) -> int:
        return self.first + self.queries.shape[2]


class Listeners(NamedTuple):
    """What to call during a pass."""

    attention: Callable[[Attended], None] | None = None
    first_query: int = 0
    """A pass that ends before this position is not shown to `attention`."""
    logits: Callable[[int, Tensor], None] | None = None
    """Takes the position of the first of [tokens, vocabulary] logits."""
    first_logits: int = 2**31
    """Tokens from this position on have logits."""
    last_logits: int = 2**31
    layer_output: Callable[[int, Node], None] | None = None
    layers: tuple[int, ...] = ()


class Workspace:
    def __init__(
        self,
        runner: Runner,
        sequence: LlamaSequence,
        cells: int,
        new: int,
        outputs: int,
        flash_attention: bool | None,
        pause: Pause = None,
    ) -> None:
        """Opens a context for `cells` tokens, of which up to `new` are prefilled at a time."""
        self._runner, self._sequence, self._pause = runner, sequence, pause
        geometry = sequence.geometry
        batch_tokens = min(new, BATCH_TOKENS if outputs <= _LOGIT_ROWS else _LOGIT_ROWS)
        spec = ContextSpec(
            cells=cells,
            type=geometry.type,
            flash_attention=flash_attention,
            batch_tokens=batch_tokens,
            outputs=max(1, min(outputs, batch_tokens)),
            is_watched=True,
        )
        self.context = runner.open(spec, geometry)
        self.reload()

    def reload(self) -> None:
        """Moves the sequence's cache in from host memory, in place of what the context holds."""
        self._sequence.restore_to(self.context, 0)
        self._sequence.state = None

    def checkpoint(self) -> State:
        return self.context.state(is_partial=True)

    def run(self, ids: list[int], first: int, listeners: Listeners, unreported: int = 0) -> None:
        """Prefills `ids` from position `first` on. The last `unreported` are not progress."""
        geometry, outputs = (
            self._sequence.geometry,
            range(listeners.first_logits, listeners.last_logits),
        )
        for batch in _batches(len(ids), self.context.spec.batch_tokens):
            positions = range(first + batch.start, first + batch.stop)
            tokens = [Token(ids[n], first + n, 0, first + n in outputs) for n in batch]
            reported = max(0, min(batch.stop, len(ids) - unreported) - batch.start)
            is_early = positions.stop <= listeners.first_query
            active = listeners._replace(attention=None) if is_early else listeners
            if geometry.skips_rows:
                self.context.keep_every_row(bool(active.attention or active.layers))
            calls = enumerate(geometry.calls)
            watch = partial(self._watch, active, calls, positions, reported)
            logits = self.context.run(tokens, watch)
            if active.attention and next(calls, None) is not None:
                raise LayoutError("its attention")
            if listeners.logits and len(logits):
                listeners.logits(max(positions.start, listeners.first_logits), logits)

    def rows(self, layer: int, cells: int) -> tuple[Tensor, Tensor]:
        """Returns a global layer's keys and values as stored. Cells are in order of position."""
        spec, read = self._sequence.geometry.layers[layer], self.context.cache_rows
        return read(spec.key_cache, cells), read(spec.value_cache, cells, are_values=True)

    def keys(self, attended: Attended) -> DenseKV:
        """Returns the keys that these queries see. They stand in for the values too."""
        sequence, layer = self._sequence, attended.layer
        cells = attended.stop - sequence.length + sequence.held
        rows = self.context.cache_rows(sequence.geometry.layers[layer].key_cache, cells)
        keys = sequence.geometry.vectors(layer, rows)
        return DenseKV(keys, keys, sequence.positions(layer, attended.stop - sequence.length))

    def _watch(
        self,
        listeners: Listeners,
        calls: Iterator[tuple[int, int | None]],
        positions: range,
        reported: int,
        node: Node,
    ) -> Callable[[], None] | None:
        if node.is_attention:
            call, layer = next(calls, (0, None))
            return partial(self._attended, listeners, node, call, layer, positions, reported)
        if listeners.layer_output and (layer := node.layer_output) in listeners.layers:
            return partial(listeners.layer_output, layer, node)
        return None

    def _attended(
        self,
        listeners: Listeners,
        node: Node,
        call: int,
        layer: int | None,
        positions: range,
        reported: int,
    ) -> None:
        geometry = self._sequence.geometry
        if listeners.attention and layer is not None:
            queries = geometry.queries(layer, node)
            if queries.shape[2] != len(positions):
                raise LayoutError("its attention")
            reader = call if geometry.calls.index(layer) < call else 0
            with torch.no_grad():
                listeners.attention(Attended(layer, queries, positions.start, reader))
        self._runner.report(reported)
        if self._pause is not None:
            self._pause()


def _batches(count: int, size: int) -> Iterator[range]:
    """Divides tokens into passes. A last one that would be under a tile takes one from its left."""
    start = 0
    while (left := count - start) > 0:
        is_followed_by_few = size < left < size + TILE and size > TILE
        length = size - TILE if is_followed_by_few else min(size, left)
        yield range(start, start + length)
        start += length
