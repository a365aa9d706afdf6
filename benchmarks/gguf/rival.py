"""llama.cpp by itself: its C functions, and a greedy choice of each token."""

import ctypes
import time
import weakref
from typing import Any

import numpy as np

from kvsift.llama_cpp.layouts import Packing, State
from kvsift.llama_cpp.library import api
from kvsift.llama_cpp.weights import Weights

_BATCH = 512


class Rival:
    """One context with a full cache. It uses the same weights and threads as kvsift does."""

    def __init__(
        self, weights: Weights, tokens: int, flash: bool, rows: int = 1, unified: bool = True
    ) -> None:
        params: Any = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = tokens * rows, rows, unified
        params.n_batch = params.n_ubatch = _BATCH
        params.n_threads = params.n_threads_batch = weights.threads
        params.flash_attn_type = int(flash)
        self._context, self._batch = (
            api.llama_init_from_model(weights.handle, params),
            api.llama_batch_init(_BATCH, 0, 1),
        )
        weakref.finalize(self, api.llama_free, self._context)
        self._vocabulary, self._packing = (
            weights.vocabulary,
            Packing(1 if unified else rows, not flash),
        )
        self._next, self._length = [0] * rows, 0
        self.seconds = self.steps = 0.0
        """What `decode` has taken so far."""
        self.prefill_seconds = 0.0

    def prefill(self, ids: list[int], stop: int | None = None) -> None:
        """Gives every row the rest of this prompt, or those of its passes that end by `stop`."""
        started, stop = time.perf_counter(), len(ids) if stop is None else stop // _BATCH * _BATCH
        while self._length < stop:
            places = range(self._length, min(stop, self._length + _BATCH))
            for row in range(len(self._next)):
                if chosen := self._run([(ids[n], n, row, n == len(ids) - 1) for n in places]):
                    self._next[row] = chosen[0]
            self._length = places.stop
        self.prefill_seconds += time.perf_counter() - started

    def restore(self, state: State, length: int) -> None:
        data, self._length = state.packed(self._packing), length
        pointer = ctypes.cast(data.data_ptr(), ctypes.POINTER(ctypes.c_uint8))
        if not api.llama_state_seq_set_data(self._context, pointer, len(data), 0):
            raise RuntimeError("llama.cpp refused the state.")

    def decode(self, steps: int) -> None:
        started = time.perf_counter()
        for position in range(self._length, self._length + steps):
            self._next = self._run([(id, position, row, True) for row, id in enumerate(self._next)])
        self._length += steps
        self.seconds += time.perf_counter() - started
        self.steps += steps

    @property
    def tokens_per_s(self) -> float:
        return self.steps * len(self._next) / self.seconds

    def _run(self, tokens: list[tuple[int, int, int, bool]]) -> list[int]:
        batch = self._batch
        for n, (id, position, row, has_logits) in enumerate(tokens):
            batch.token[n], batch.pos[n], batch.logits[n] = id, position, has_logits
            batch.n_seq_id[n], batch.seq_id[n][0] = 1, row
        batch.n_tokens = len(tokens)
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        if not (outputs := sum(token[3] for token in tokens)):
            return []
        logits = np.ctypeslib.as_array(
            api.llama_get_logits(self._context), (outputs, self._vocabulary)
        )
        return logits.argmax(axis=1).tolist()
