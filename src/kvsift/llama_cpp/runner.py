"""Holds what all the engines of one loaded GGUF model share, and opens their contexts."""

from collections.abc import Callable
from functools import cached_property

import torch

from kvsift.cache.block_pool import OutOfMemoryError
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size
from kvsift.llama_cpp.context import ContextSpec, LlamaContext
from kvsift.llama_cpp.memory import CPU, LlamaMemory
from kvsift.llama_cpp.probe import Geometry, probe, quantised
from kvsift.llama_cpp.weights import Weights
from kvsift.models.free_memory import free_bytes, release_unused_memory

_BLOCK_NUMBERS = 32  # q8_0 and q4_0 give this many numbers one scale.


class Runner:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._geometries = {0: probe(weights, weights.cache_type(None))}
        self.copying: list[torch.Tensor] | None = None
        """Each global layer's copy scores, once they are measured."""
        self.on_work: Callable[[int], None] | None = None
        """Is told of each prefilled token, once for each layer that attends."""

    def geometry(self, cache_bits: int | None = None) -> Geometry:
        if (bits := cache_bits or 0) not in self._geometries:
            self._require_quantisable()
            with self.weights.lock:
                cache_type = self.weights.cache_type(bits)
                self._geometries[bits] = quantised(self.weights, self._geometries[0], cache_type)
        return self._geometries[bits]

    @cached_property
    def memory(self) -> LlamaMemory:
        return LlamaMemory(self.weights, self.geometry)

    def flash_attention(self, geometry: Geometry, has_few_queries: bool) -> bool | None:
        """Returns a context's setting. On a CPU, flash attention is slow for a few queries."""
        weights = self.weights
        if geometry.is_quantised:
            return True
        # A state moves between the two settings only if its layout is known.
        may_be_off = has_few_queries and not weights.gpu_layers and geometry.format.has_global
        return False if weights.flash_attention is None and may_be_off else weights.flash_attention

    def open(
        self, spec: ContextSpec, geometry: Geometry, reclaim: Callable[[], bool] = bool
    ) -> LlamaContext:
        """Opens a context, if it fits. `reclaim` frees some memory, or returns False."""
        needed = self.memory.context_bytes(spec, geometry)
        # The system would grant the memory, and then kill the process as llama.cpp clears it.
        while not self.weights.gpu_layers and needed > (free_bytes(CPU) or needed):
            has_reclaimed = reclaim()
            release_unused_memory()
            if not has_reclaimed and needed > (free := free_bytes(CPU) or needed):
                raise OutOfMemoryError(
                    f"A cache of {spec.cells * spec.packing.streams:,} tokens needs about "
                    f"{size(needed)} of memory, and {size(free)} is free. Use a budget with "
                    "chunks, or cache bits."
                )
        context = LlamaContext(self.weights, spec, geometry.format)
        if torch.autograd._profiler_enabled():
            # The evaluation reads peak memory from torch's profiler, which cannot see llama.cpp's.
            context.stand_in = torch.empty(needed, dtype=torch.uint8, device=CPU)
        return context

    def report(self, work: int) -> None:
        if self.on_work is not None:
            self.on_work(work)

    def _require_quantisable(self) -> None:
        if self.weights.flash_attention is False:
            raise KvsiftError(
                "llama.cpp quantises a cache only with flash attention, and so not in float32. "
                "Leave out the cache bits, or that setting."
            )
        layers = self._geometries[0].layers
        if any(
            layer.key_dim % _BLOCK_NUMBERS or layer.value_dim % _BLOCK_NUMBERS for layer in layers
        ):
            raise KvsiftError(
                f"llama.cpp quantises only heads whose size is a multiple of {_BLOCK_NUMBERS}. "
                "Leave out the cache bits."
            )
