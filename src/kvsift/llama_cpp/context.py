"""One of llama.cpp's contexts: a KV cache of a fixed size, and forward passes over it.

llama.cpp aborts on a batch, a token or a sequence id that is out of range, so all are checked here.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvsift.cache.block_pool import OutOfMemoryError
from kvsift.errors import KvsiftError
from kvsift.llama_cpp.layouts import Node, Packing, State, StateFormat
from kvsift.llama_cpp.library import Guard, api, logged_error
from kvsift.llama_cpp.weights import Weights

BATCH_TOKENS = 512
MOST_SLOTS = 256
CELL_MULTIPLE = 256  # llama.cpp rounds each stream up to this.
_NO_ROOM = 1

Watch = Callable[[Node], Callable[[], None] | None]
"""Is asked about each node before it is computed. It may return what to do once it has been."""


class NoRoomError(OutOfMemoryError):
    """The context's cache has too few free cells. No sequence in it has changed."""

    def __init__(self) -> None:
        super().__init__("llama.cpp's cache has no room for these tokens.")


@dataclass(frozen=True, kw_only=True)
class ContextSpec:
    cells: int
    """The tokens that each stream can hold."""
    type: int
    flash_attention: bool | None = None
    slots: int = 1
    """The sequences that it can hold. A slot is what llama.cpp calls a sequence id."""
    is_unified: bool = True
    """Whether all the slots share one stream of cells. Otherwise each has one."""
    batch_tokens: int = BATCH_TOKENS
    outputs: int = 1
    """The most tokens of one pass that can have logits."""
    is_watched: bool = False
    """Whether passes can be watched. llama.cpp then calls into Python for each node of each."""

    @property
    def packing(self) -> Packing:
        return Packing(1 if self.is_unified else self.slots, self.flash_attention is False)


class Token(NamedTuple):
    id: int
    position: int
    slot: int = 0
    has_logits: bool = False


class _Watcher:
    """Takes a context's callbacks. It is apart from the context, so that they make no cycle."""

    def __init__(self) -> None:
        self.guard, self.caches = Guard(), dict[bytes, Node]()
        self.watch: Watch | None = None
        self.action: Callable[[], None] | None = None

    def on_node(self, address: int, is_question: bool, _: object) -> bool:
        guard = self.guard
        if is_question:
            self.action = None if guard.error else guard.call(self._ask, address)
            return self.action is not None or guard.error is not None
        if self.action is not None:
            guard.call(self.action)
        return guard.error is None

    def has_failed(self, _: object) -> bool:
        return self.guard.error is not None

    def _ask(self, address: int) -> Callable[[], None] | None:
        node = Node.from_address(address)
        if not self.caches:
            node.require_known_layout()
        if cache := node.written_cache:
            self.caches[cache.name] = cache
        return self.watch(node) if self.watch else None


class LlamaContext:
    stand_in: Tensor | None = None
    """An untouched tensor of the context's size, while torch's profiler counts memory."""
    _is_abortable = False

    def __init__(self, weights: Weights, spec: ContextSpec, format: StateFormat) -> None:
        self.spec, self.format, self._weights, self._watcher = spec, format, weights, _Watcher()
        self._on_node = api.ggml_backend_sched_eval_callback(self._watcher.on_node)
        self._has_failed = api.ggml_abort_callback(self._watcher.has_failed)
        with Guard():
            if not (handle := api.llama_init_from_model(weights.handle, self._params())):
                raise OutOfMemoryError(
                    f"llama.cpp cannot make a cache of {spec.cells * spec.packing.streams:,} "
                    f"tokens: {logged_error()}. Use a smaller budget, chunks or fewer GPU layers."
                )
            self._handle, self._memory = handle, api.llama_get_memory(handle)
            self._batch = api.llama_batch_init(spec.batch_tokens, 0, 1)
            weakref.finalize(self, _free, handle, self._batch, weights)
        self._most_tokens = min(spec.batch_tokens, api.llama_n_batch(handle))

    def _params(self) -> Any:
        spec, weights, params = self.spec, self._weights, api.llama_context_default_params()
        params.n_ctx = max(CELL_MULTIPLE, spec.cells, spec.batch_tokens) * spec.packing.streams
        params.n_batch = params.n_ubatch = spec.batch_tokens
        params.n_seq_max, params.n_outputs_max = spec.slots, max(spec.outputs, spec.slots)
        params.n_threads = params.n_threads_batch = weights.threads
        params.type_k = params.type_v = spec.type
        params.flash_attn_type = -1 if spec.flash_attention is None else spec.flash_attention
        params.kv_unified, params.op_offload = spec.is_unified, bool(weights.gpu_layers)
        params.swa_full = False  # By default, sliding layers get a cache of the whole context.
        if spec.is_watched:
            params.cb_eval = self._on_node
        return params

    def run(
        self, tokens: Sequence[Token], watch: Watch | None = None, is_step: bool = False
    ) -> Tensor:
        """Runs one forward pass. Returns [tokens that asked for them, vocabulary] logits.

        An unwatched decode step runs to its end. Any other pass stops at an exception or a signal.
        """
        batch, spec, vocabulary = self._batch, self.spec, self._weights.vocabulary
        outputs = sum(token.has_logits for token in tokens)
        assert 0 < len(tokens) <= self._most_tokens
        assert outputs <= max(spec.outputs, spec.slots)
        for index, (id, position, slot, has_logits) in enumerate(tokens):
            if not 0 <= id < vocabulary:
                raise KvsiftError(f"There is no token {id}: the model has {vocabulary:,}.")
            batch.token[index], batch.pos[index], batch.logits[index] = id, position, has_logits
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, self._checked(slot)
        batch.n_tokens, self._watcher.watch = len(tokens), watch
        if self._is_abortable == is_step:
            callback = api.ggml_abort_callback() if is_step else self._has_failed
            api.llama_set_abort_callback(self._handle, callback, None)
            self._is_abortable = not is_step
        try:
            with nullcontext() if is_step and watch is None else self._watcher.guard:
                status = api.llama_decode(self._handle, batch)
        finally:
            self._watcher.watch = self._watcher.action = None
        if status == _NO_ROOM:
            raise NoRoomError
        if status:
            raise KvsiftError(f"llama.cpp failed in a forward pass: {logged_error()}.")
        logits = np.empty((outputs, vocabulary), np.float32)
        if outputs:
            ctypes.memmove(logits.ctypes.data, api.llama_get_logits(self._handle), logits.nbytes)
            if not logits.max() < np.inf:
                raise KvsiftError(
                    f"The logits of {self._weights.file.name} are not numbers. Its weights are "
                    "damaged, or it overflows a 16-bit cache."
                )
        return torch.from_numpy(logits)

    def keep_every_row(self, is_on: bool) -> None:
        """Stops Gemma 4's key-sharing layers from skipping the tokens that have no logits."""
        api.llama_set_embeddings_layer_inp(self._handle, self._weights.file.layers - 1, is_on)

    def cache_rows(self, name: bytes, count: int, are_values: bool = False) -> Tensor:
        """Returns the first cells of a cache tensor that a watched pass has written to."""
        return self._watcher.caches[name].rows(
            count, are_values and self.spec.packing.is_transposed
        )

    def state_bytes(self, slot: int, is_partial: bool = False) -> Tensor:
        """Returns a sequence's state as llama.cpp saves it. A partial one has no global layers."""
        arguments = self._checked(slot), api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * is_partial
        size = api.llama_state_seq_get_size_ext(self._handle, *arguments)
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        if api.llama_state_seq_get_data_ext(self._handle, _pointer(data), size, *arguments) != size:
            raise KvsiftError(f"llama.cpp could not copy a sequence out: {logged_error()}.")
        return data

    def state(self, slot: int = 0, is_partial: bool = False) -> State:
        format = self.format._replace(has_global=self.format.has_global and not is_partial)
        return State.parse(self.state_bytes(slot, is_partial), format, self.spec.packing)

    def restore(self, slot: int, state: State, is_partial: bool = False) -> None:
        """Replaces what the slot holds. If that fails, llama.cpp has emptied the slot."""
        data = state.packed(self.spec.packing)
        arguments = self._checked(slot), api.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * is_partial
        if not api.llama_state_seq_set_data_ext(
            self._handle, _pointer(data), len(data), *arguments
        ):
            raise NoRoomError

    def rewind(self, slot: int, length: int, checkpoint: State | None) -> None:
        """Drops the tokens past `length`, where the partial state was `checkpoint`.

        Sliding and recurrent layers cannot go back by themselves.
        """
        if api.llama_memory_seq_pos_max(self._memory, self._checked(slot)) < length:
            return
        if checkpoint is not None:
            self.restore(slot, checkpoint, is_partial=True)
        if not api.llama_memory_seq_rm(self._memory, slot, length, -1):
            raise KvsiftError("llama.cpp cannot take tokens back out of this model's cache.")

    def clear(self, slot: int) -> None:
        api.llama_memory_seq_rm(self._memory, self._checked(slot), -1, -1)

    def share(self, source: int, target: int) -> None:
        """Gives an empty slot the same cells as another."""
        assert self.spec.is_unified
        api.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(target), -1, -1)

    def _checked(self, slot: int) -> int:
        assert 0 <= slot < self.spec.slots
        return slot


def _pointer(data: Tensor) -> Any:
    return ctypes.cast(data.data_ptr(), ctypes.POINTER(ctypes.c_uint8))


def _free(handle: int, batch: Any, weights: Weights) -> None:
    """Frees a context. It takes the weights so that they outlive it."""
    api.llama_batch_free(batch)
    api.llama_free(handle)
