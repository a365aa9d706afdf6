"""Moves a sequence's uncut cache between llama.cpp and the store, with its rows as they are."""

from collections.abc import Callable

from torch import Tensor

from kvsift.cache.snapshot import RecurrentState
from kvsift.llama_cpp.layouts import Packing, State
from kvsift.llama_cpp.probe import Geometry
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.store.segments import LayerShape, SegmentLayout
from kvsift.store.uncut import UncutKV

ReadRows = Callable[[int, int], tuple[Tensor, Tensor]]
"""Returns the keys and values of a layer's first so many cells, each as [cells, row]."""


def layout_of(geometry: Geometry) -> SegmentLayout:
    """Returns a layout with one head, whose vectors are the rows of all of a layer's heads."""
    pairs = zip(geometry.cells.keys, geometry.cells.values, strict=True)
    return SegmentLayout(LayerShape(1, k.shape[1], v.shape[1], k.dtype) for k, v in pairs)


def rows_in(state: State) -> ReadRows:
    cells = state.cells
    assert cells is not None
    return lambda layer, count: (cells.keys[layer][:count], cells.values[layer][:count])


def record(uncut: UncutKV, read: ReadRows, length: int) -> None:
    """Gives the store the global layers of an uncut sequence, if it lacks any of their tokens."""

    def as_one_head(layer: int) -> tuple[Tensor, Tensor]:
        keys, values = read(layer, length)
        return keys[None], values[None]

    uncut.record_all(as_one_head, length)


def as_saved(checkpoint: State) -> RecurrentState:
    return {"partial": checkpoint.packed(Packing())}


def checkpoint_from(saved: RecurrentState, geometry: Geometry) -> State:
    if not saved:
        return geometry.sample.partial()
    return State.parse(saved["partial"], geometry.format._replace(has_global=False), Packing())


def fill(
    sequence: LlamaSequence, uncut: UncutKV, ids: list[int], checkpoint: State, packing: Packing
) -> LlamaSequence:
    """Gives an empty sequence the uncut cache of `ids`, in host memory, and returns it."""
    geometry, stored = sequence.geometry, min(len(ids), uncut.stored_tokens)

    def unfilled(samples: list[Tensor]) -> list[Tensor]:
        return [rows.new_empty(len(ids), rows.shape[1], device="meta") for rows in samples]

    # The rows are copied once, straight into the bytes that llama.cpp will restore.
    cells = geometry.cells.holding(
        unfilled(geometry.cells.keys), unfilled(geometry.cells.values), ids
    )
    state = State.parse(checkpoint.with_cells(cells).packed(packing), geometry.format, packing)
    for layer in range(len(geometry.layers)):
        keys, values = (rows[None] for rows in rows_in(state)(layer, len(ids)))
        uncut.read_into(layer, 0, keys[:, :stored], values[:, :stored])
        if stored < len(ids):
            keys[:, stored:], values[:, stored:] = uncut.tails[layer]
    sequence.tokens, sequence.state, sequence.checkpoint = list(ids), state, checkpoint
    return sequence
