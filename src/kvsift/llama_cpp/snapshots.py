"""Converts a sequence to and from the `Snapshot` that a document is saved as."""

import torch
from torch import Tensor

from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.snapshot import Snapshot
from kvsift.llama_cpp.layouts import Packing, State
from kvsift.llama_cpp.sequence import Kept, LlamaSequence

# The name has a number, since its bytes are in a layout that a later llama.cpp may change.
_PARTIAL_STATE = "llama_cpp_1"


def export(sequence: LlamaSequence) -> Snapshot:
    """Copies a sequence that is in host memory. Its keys and values stay as llama.cpp has them."""
    state, layers = sequence.state, []
    assert state is not None
    assert state.cells is not None
    for index, layer in enumerate(sequence.geometry.layers):
        keys, values = (
            rows[index][: sequence.held]
            .unflatten(1, (layer.heads, -1))
            .transpose(0, 1)
            .contiguous()
            for rows in (state.cells.keys, state.cells.values)
        )
        layers.append(PackedKV.of(DenseKV(keys, values, sequence.positions(index))))
    partial = sequence.checkpoint if sequence.length == sequence.prefilled else None
    return Snapshot(
        sequence.ids,
        sequence.prefilled,
        layers,
        replayed=tuple(scores.flatten(0, 1) for scores in sequence.kept.replayed),
        state={_PARTIAL_STATE: (partial or state.partial()).packed(Packing())},
    )


def restore(snapshot: Snapshot, sequence: LlamaSequence) -> LlamaSequence:
    """Fills an empty sequence, and returns it."""
    geometry, layers = sequence.geometry, [layer.dense() for layer in snapshot.layers]

    def rows(by_head: Tensor) -> Tensor:
        return by_head.transpose(0, 1).flatten(1)

    keys, values = [rows(kv.keys) for kv in layers], [rows(kv.values) for kv in layers]
    replayed = tuple(
        scores.view(*kv.positions.shape, 2)
        for scores, kv in zip(snapshot.replayed, layers, strict=False)
    )
    format = geometry.format._replace(has_global=False)
    sequence.tokens = list(snapshot.ids)
    sequence.checkpoint = State.parse(snapshot.state[_PARTIAL_STATE], format, Packing())
    sequence.state = sequence.checkpoint.with_cells(
        geometry.cells.holding(keys, values, snapshot.ids)
    )
    sequence.kept = Kept(
        sequence.length, tuple(kv.positions.to(torch.int32) for kv in layers), replayed
    )
    sequence.end_prefill(0)
    return sequence
