"""Cuts a sequence's global layers, one at a time, into a state in host memory."""

import torch
from torch import Tensor

from kvsift.cache.layer import DenseKV
from kvsift.eviction.evictor import Evictor, PrefilledLayer
from kvsift.eviction.scorer import is_built_in
from kvsift.eviction.selection import EqualHeads
from kvsift.llama_cpp.sequence import Kept, LlamaSequence
from kvsift.llama_cpp.stored import ReadRows


def cut(sequence: LlamaSequence, read: ReadRows, evictor: Evictor) -> None:
    """Keeps what the evictor's scorer chooses, by the sequence's `stats`."""
    geometry, selection, guide = sequence.geometry, evictor.selection, evictor.guide
    assert isinstance(selection, EqualHeads)
    gathered, cells = _Gathered(sequence), sequence.held + guide
    replayed, selection.copies_vectors = [], False
    # Copying the values takes a tenth of a cut. kvsift's scorers can take a 16-bit view of them.
    assert evictor.policy.scorer is not None
    takes_a_view = is_built_in(evictor.policy.scorer) and not geometry.is_quantised
    for index, layer in enumerate(geometry.layers):
        (keys, values), stats = read(index, cells), sequence.stats[index]
        positions = sequence.positions(index, guide)
        if takes_a_view:
            value_vectors = values.unflatten(1, (layer.heads, -1)).transpose(0, 1)
        else:
            value_vectors = geometry.vectors(index, values, are_values=True)
        kv = DenseKV(geometry.vectors(index, keys), value_vectors, positions)
        evictor.add(index, PrefilledLayer(kv, (cells,) * layer.heads, layer.params, stats))
        columns = torch.searchsorted(positions, selection.pop_layer().positions)
        gathered.add(keys, values, positions, columns)
        if "replayed" in evictor.policy.needs:
            replayed.append(stats["replayed"].take_along_dim(columns[..., None], dim=1))
    selection.checks.verify(selection.checks.results().tolist())
    gathered.finish(tuple(replayed))


def forget(sequence: LlamaSequence, read: ReadRows, span: range) -> None:
    """Drops the tokens at these positions, from a sequence whose heads all hold the same."""
    gathered = _Gathered(sequence)
    for index in range(len(sequence.geometry.layers)):
        positions = sequence.positions(index)
        stays = (positions[0] < span.start) | (positions[0] >= span.stop)
        columns = stays.nonzero().T.expand(len(positions), -1)
        gathered.add(*read(index, sequence.held), positions, columns)
    gathered.finish()


def _rows_of(rows: Tensor, columns: Tensor) -> Tensor:
    """Returns [kept, row] from [cells, row], with each head's part taken from its `columns`."""
    heads, width = len(columns), rows.shape[1]
    if rows.is_contiguous():
        parts = (columns.T * heads + torch.arange(heads)).flatten()
        return rows.view(-1, width // heads).index_select(0, parts).view(-1, width)
    # Transposed values stay so, which is how the next context will most likely take them.
    by_head = rows.T.unflatten(0, (heads, -1))
    return by_head.gather(2, columns[:, None].expand(-1, width // heads, -1)).view(width, -1).T


class _Gathered:
    """Copies each head's kept rows as they are stored, so a quantised one loses nothing."""

    def __init__(self, sequence: LlamaSequence) -> None:
        self._sequence = sequence
        self._keys, self._values, self._positions = list[Tensor](), list[Tensor](), list[Tensor]()

    def add(self, keys: Tensor, values: Tensor, positions: Tensor, columns: Tensor) -> None:
        self._keys.append(_rows_of(keys, columns))
        self._values.append(_rows_of(values, columns))
        self._positions.append(positions.gather(1, columns))

    def finish(self, replayed: tuple[Tensor, ...] = ()) -> None:
        sequence = self._sequence
        assert sequence.checkpoint is not None
        cells = sequence.geometry.cells.holding(self._keys, self._values, sequence.ids)
        sequence.state = sequence.checkpoint.with_cells(cells)
        sequence.kept = Kept(sequence.length, tuple(self._positions), replayed)
