"""One sequence's uncut keys and values: whole segments in the store, and a tail in memory."""

import copy
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

import safetensors.torch
from torch import Tensor

from kvsift.cache.snapshot import RecurrentState
from kvsift.cache.transfer import start_download
from kvsift.store.segments import (
    SEGMENT_TOKENS,
    SegmentLayout,
    segment_names,
    state_name,
    whole_segments,
)
from kvsift.store.store import Store, Writing

_WAITING_LAYERS = 2  # A prefill runs at most this many layers ahead of the disk, to bound memory.
_PAUSE_SECONDS = 0.01


class UncutKV:
    """A prefill calls `look_up` first, and then `record` for each layer of each forward pass."""

    def __init__(
        self, store: Store, scope: object, layout: SegmentLayout, ids: list[int], holds_all: bool
    ) -> None:
        """If it `holds_all`, it keeps in memory the tail and any segment that the disk refuses."""
        self.store, self.layout, self.holds_all = store, layout, holds_all
        self.segments: list[Tensor] = []
        """The bytes of the leading segments. The list is replaced, and never changed."""
        self.tails: dict[int, tuple[Tensor, Tensor]] = {}
        """Each layer's keys and values after the segments, as [heads, tokens, dim]."""
        self.has_gap = False
        """Whether some tokens could not be recorded. Nothing after them is."""
        self._names = segment_names(scope, layout, ids)
        self._keep = {*self._names, *map(state_name, self._names)}
        self._writings: list[Writing] | None = None
        self._writes = deque[Future[None]]()
        self._unfilled: list[list[Tensor]] = []
        self._pause: Callable[[], None] | None = None

    @property
    def stored_tokens(self) -> int:
        return len(self.segments) * SEGMENT_TOKENS

    def look_up(self, pause: Callable[[], None] | None = None) -> None:
        """Finds and checks the prompt's leading segments.

        It calls `pause` after each, and later whenever `record` waits for the disk.
        """
        self._pause = pause
        for name in self._names:
            segment = self.store.read(name)
            if segment is None or len(segment) != self.layout.nbytes:
                break
            self.segments = [*self.segments, segment]
            if pause is not None:
                pause()
        self._touch()

    def recall(self, most: int, has_state: bool) -> tuple[int, RecurrentState]:
        """Returns how many tokens need no prefill, up to `most`, and the state after them."""
        length = min(self.stored_tokens, whole_segments(most))
        while has_state and length:
            if (state := self.store.read(self._state_name(length))) is not None:
                return length, safetensors.torch.load(state.numpy().tobytes())
            length -= SEGMENT_TOKENS
        return length, {}

    def save_state(self, length: int, state: RecurrentState) -> None:
        parts = {name: part.contiguous().cpu().clone() for name, part in state.items()}
        content = safetensors.torch.save(parts)
        for writing in self.store.begin(len(content), 1, self._keep, holds=False):
            writing.append(memoryview(content))
            writing.finish(self._state_name(length))

    def lacks(self, length: int) -> bool:
        """Returns whether `record` would keep anything of a sequence this long."""
        return self.holds_all or self.stored_tokens < whole_segments(length)

    def record(self, layer: int, keys: Tensor, values: Tensor, stop: int) -> None:
        """Takes a layer's [heads, tokens, dim] keys and values, which end at position `stop`.

        It stores the whole segments among them that it lacks. Layers must come in order.
        """
        start, first = self.stored_tokens, stop - keys.shape[1]
        self.has_gap |= first > start  # A sliding layer has already dropped some of them.
        if self.has_gap:
            self._writings = None
            return
        end = max(start, whole_segments(stop))
        if self.holds_all:
            self._keep_tail(layer, keys[:, end - first :], values[:, end - first :])
        if start == end:
            return
        if self._writings is None:
            count = (end - start) // SEGMENT_TOKENS
            self._writings = self.store.begin(self.layout.nbytes, count, self._keep, self.holds_all)
        if self._writings:
            columns = slice(start - first, start - first + len(self._writings) * SEGMENT_TOKENS)
            rows = start_download(self.layout.packed(layer, keys[:, columns], values[:, columns]))
            self._writes.append(self.store.writer.submit(_append_rows, self._writings, rows))
            self._wait(_WAITING_LAYERS)
        if layer == len(self.layout.layers) - 1:
            self._publish()
            self.has_gap = self.stored_tokens < end

    def record_all(self, read: Callable[[int], tuple[Tensor, Tensor]], stop: int) -> None:
        """Records each layer that `read` returns, unless nothing of them would be kept."""
        if self.lacks(stop):
            for layer in range(len(self.layout.layers)):
                self.record(layer, *read(layer), stop)

    def read_into(self, layer: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Fills [heads, tokens, dim] tensors on the host, from the segment at `start` on."""
        segments = self.segments[start // SEGMENT_TOKENS :]
        for offset, segment in zip(range(0, keys.shape[1], SEGMENT_TOKENS), segments, strict=False):
            for target, part in zip((keys, values), self.layout.views(segment, layer), strict=True):
                target[:, offset : offset + SEGMENT_TOKENS] = part

    def fork(self) -> Self:
        fork = copy.copy(self)
        vars(fork).update(tails=dict(self.tails), _pause=None)
        return fork

    def _keep_tail(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer == 0:
            # Made one at a time, between each layer's large temporaries, the tails would split the
            # heap's free space. That can double the peak.
            self._unfilled = [
                [
                    keys.new_empty(s.heads, keys.shape[1], dim, dtype=s.dtype)
                    for dim in (s.key_dim, s.value_dim)
                ]
                for s in (self.layout.layers if keys.is_cpu else ())
            ]
        if self._unfilled and keys.is_cpu:
            kept_keys, kept_values = self._unfilled[layer]
            self.tails[layer] = kept_keys.copy_(keys), kept_values.copy_(values)
        else:
            self.tails[layer] = keys.clone(), values.clone()
        if layer == len(self.layout.layers) - 1:
            self._unfilled = []

    def _wait(self, unfinished: int) -> None:
        while len(self._writes) > unfinished:
            # A slow disk holds up this prefill, but not a server's other answers.
            while self._pause and not wait([self._writes[0]], _PAUSE_SECONDS).done:
                self._pause()
            self._writes.popleft().result()

    def _publish(self) -> None:
        self._wait(0)
        writings, self._writings = self._writings or [], None
        for writing in writings:
            # A segment with part of an answer has no name, so that no other request can probe it.
            name = next(iter(self._names[len(self.segments) :]), None)
            if (segment := writing.finish(name)) is None:
                break
            self.segments = [*self.segments, segment]
        self._touch()

    def _touch(self) -> None:
        names = self._names[: len(self.segments)]
        self.store.touch([entry for name in names for entry in (name, state_name(name))])

    def _state_name(self, length: int) -> str:
        return state_name(self._names[length // SEGMENT_TOKENS - 1])


def _append_rows(writings: list[Writing], rows: Callable[[], Tensor]) -> None:
    for writing, row in zip(writings, rows().numpy(), strict=True):
        writing.append(row.data)
