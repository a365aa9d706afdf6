"""Cuts sequences in the middle of their answers, for a late cut, `hold` or `renumber`.

A decode step records no queries, so that its graph stays valid. Instead the latest tokens are
prefilled again, in one forward pass for all the rows that are due.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.block_pool import OutOfMemoryError
from kvsift.cache.block_table import gather
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.eviction.evictor import Evictor, PrefilledLayer, can_cut_together, finish_all
from kvsift.eviction.query_stats import Observer
from kvsift.models.free_memory import free_bytes
from kvsift.paged.prefill import Prefill, PrefillSetup
from kvsift.paged.prefill_pass import PrefillPass, StopForwardError
from kvsift.paged.sequence import PagedSequence

_SHARE_OF_FREE_MEMORY, _BYTES_WHERE_UNKNOWN = 0.25, 2**30
_WORK_BYTES = 24  # Copies, weights and scores take this many bytes for each cached element.


def cut_all(
    setup: PrefillSetup, sequences: list[PagedSequence]
) -> Iterator[tuple[list[PagedSequence], list[Snapshot]]]:
    """Yields batches of the sequences, and a snapshot of each after its cut. None is changed."""
    by_new_tokens: dict[int, list[PagedSequence]] = defaultdict(list)
    for sequence in sequences:
        if not sequence.kv.tables:  # A cut freed its blocks, and then failed to store the new ones.
            raise OutOfMemoryError("Memory ran out during a cut, and this answer's cache was lost.")
        schedule, start = sequence.schedule, _first_prefilled_again(sequence)
        setup.context.require_fits(sequence.length)
        has_chunks = schedule.chunk_ends(start, sequence.length, 0)
        takes_more_passes = has_chunks or "replayed" in schedule.policy.needs
        if setup.is_plain and start < sequence.length and not takes_more_passes:
            by_new_tokens[sequence.length - start].append(sequence)
            continue
        job, kept = Extension(Prompt(sequence.ids, question=0), logits=0), sequence.kept_by_a_cut()
        prefill = Prefill(setup, job, schedule, None, sequence.past(start), kept)
        evictor = prefill.run() if sequence.kv.decoded else prefill.cut_again()
        yield [sequence], finish_all([evictor])
    for new, rows in by_new_tokens.items():
        for batch in _within_memory(setup, rows):
            yield _cut_in_one_pass(setup, batch, new)


def _first_prefilled_again(sequence: PagedSequence) -> int:
    """Returns the position from which tokens are prefilled again, to give the scorer queries."""
    tokens = max(sequence.schedule.policy.least, sequence.schedule.stride)
    return max(sequence.kv.prefilled, sequence.length - tokens)


def _within_memory(setup: PrefillSetup, rows: list[PagedSequence]) -> Iterator[list[PagedSequence]]:
    """Yields batches of rows with heads of similar length, since all are padded to the longest."""
    if len(rows) == 1:
        yield rows
        return
    free = free_bytes(setup.runner.device)
    room = _BYTES_WHERE_UNKNOWN if free is None else _SHARE_OF_FREE_MEMORY * free
    widest = max(spec.heads * (spec.key_dim + spec.value_dim) for spec in setup.specs)
    rows = sorted(rows, key=lambda row: -row.kv.longest_head)
    # What a row keeps is held twice, while it is copied into blocks.
    kept_bytes = 2 * max(row.kept_by_a_cut() for row in rows) * rows[0].schedule.token_bytes
    while rows:
        size = max(1, int(room / (_WORK_BYTES * widest * rows[0].kv.longest_head + kept_bytes)))
        yield rows[:size]
        rows = rows[size:]


def _cut_in_one_pass(
    setup: PrefillSetup, rows: list[PagedSequence], new: int
) -> tuple[list[PagedSequence], list[Snapshot]]:
    groups: dict[object, list[PagedSequence]] = defaultdict(list)
    for row in rows:
        policy, longest = row.schedule.policy, row.schedule.longest_head(row.kept_by_a_cut())
        groups[(policy.scorer, row.pinned, longest) if can_cut_together(policy) else row] += [row]
    passes = [_StackedPass(setup, group, new) for group in groups.values()]
    rows, sizes = [row for group in groups.values() for row in group], [*map(len, groups.values())]

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        outputs = []
        inputs = query.split(sizes), key.split(sizes), value.split(sizes)
        for stacked, *parts in zip(passes, *inputs, strict=True):
            with suppress(StopForwardError):
                outputs.append(stacked.attend_rows(layer, parts, params))
        if not outputs:
            raise StopForwardError
        return torch.cat(outputs)

    ids = to_device([row.ids[-new:] for row in rows], setup.runner.device)
    positions = np.array([[row.length - row.shift] for row in rows]) + np.arange(-new, 0)
    with suppress(StopForwardError):
        setup.runner.forward(attend, ids, to_device(positions, ids.device))
    return rows, finish_all([stacked.evictor for stacked in passes])


class _StackedPass(PrefillPass):
    """Stacks several rows' heads as one row's, so the operator count does not grow with rows."""

    evictor: Evictor

    def __init__(self, setup: PrefillSetup, rows: list[PagedSequence], new: int) -> None:
        first, scorer = rows[0], rows[0].schedule.policy.scorer
        assert scorer is not None
        decoded = [row.kv.decoded - new for row in rows]
        layers = (
            gather([row.kv.table_of(layer) for row in rows], layer, decoded)
            for layer in range(len(setup.specs))
        )
        past = Snapshot(first.ids[:-new], first.kv.prefilled, [], first.shift, lazy_layers=layers)
        super().__init__(past, Observer.of([scorer]), setup.specs)
        snapshots = [
            Snapshot(row.ids, row.length, [], row.shift, pinned=row.pinned) for row in rows
        ]
        kept = [row.kept_by_a_cut() for row in rows]
        self.end_with(Evictor(first.schedule, setup.specs, snapshots, kept, turn_tokens=new))
        self.wants_output, self._rows = False, len(rows)
        self.trims_heap = all(row.trims_heap for row in rows)
        positions = np.array([[row.length] for row in rows]) + np.arange(-new, 0)
        self._positions_of = cache(partial(_for_each_head, positions))

    def attend_rows(self, layer: int, parts: list[Tensor], params: AttentionParams) -> Tensor:
        """Takes [rows, heads, new, dim] queries, keys and values, like `AttentionHandler`."""
        query, key, value = (part.flatten(0, 1)[None] for part in parts)
        if params.sinks is not None:
            params = params._replace(sinks=params.sinks.tile(self._rows))
        output = self(layer, query, key, value, params)
        return output[0].unflatten(1, (self._rows, -1)).transpose(0, 1)

    def _positions(self, key: Tensor) -> Tensor:
        return self._positions_of(key.shape[1] // self._rows, key.device)

    def _attend(self, queries: Tensor, layer: PrefilledLayer) -> Tensor:
        group, new = queries.shape[1:3]
        if new > self._observer.window or "received" in layer.stats:
            return super()._attend(queries, layer)
        # The scorer needs these very weights, so they are computed once for both.
        weights = layer.attention(self._observer.window).flatten(1, 2)
        output = (weights @ layer.kv.values.float()).to(queries.dtype)
        return output.unflatten(1, (group, new)).permute(2, 0, 1, 3)


def _for_each_head(positions: np.ndarray, heads: int, device: torch.device) -> Tensor:
    return to_device(positions.repeat(heads, axis=0), device, torch.int32)
