"""A GGUF model's weights in llama.cpp, and the settings that they run with."""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from kvsift.errors import KvsiftError, require_count
from kvsift.llama_cpp.gguf import GgufFile
from kvsift.llama_cpp.library import api, free_gpu_bytes, load_model, logged_error

CACHE_DTYPES = {"float16": api.GGML_TYPE_F16, "float32": api.GGML_TYPE_F32}
_QUANTISED_CACHES = {8: api.GGML_TYPE_Q8_0, 4: api.GGML_TYPE_Q4_0}
_MOST_THREADS = 512  # ggml aborts on more.
_GPU_SHARE_FOR_WEIGHTS = 0.8  # The rest is for the cache and the forward pass.


@dataclass(frozen=True, kw_only=True)
class Settings:
    threads: int | None = None
    gpu_layers: int | None = None
    flash_attention: bool | None = None
    """None uses it wherever it is the faster."""
    dtype: str = "float16"
    """The cache's type, where `cache_bits` does not quantise it."""

    def __post_init__(self) -> None:
        if self.threads is not None:
            require_count("threads", self.threads, 1)
            if self.threads > _MOST_THREADS:
                raise KvsiftError(f"llama.cpp takes at most {_MOST_THREADS} threads.")
        if self.gpu_layers is not None:
            require_count("gpu_layers", self.gpu_layers, 0)
        if self.gpu_layers and not free_gpu_bytes():
            raise KvsiftError(
                "This build of llama.cpp finds no GPU. Build llama-cpp-python for yours, as with "
                "CMAKE_ARGS=-DGGML_CUDA=on, or leave out the GPU layers."
            )
        if self.dtype not in CACHE_DTYPES:
            raise KvsiftError(
                f"A GGUF model's dtype is its cache's: float16 or float32, not {self.dtype!r}."
            )


def layers_that_fit(layers: int, weight_bytes: int, free_bytes: int) -> int:
    """Returns how many layers to put on the GPU. llama.cpp counts the output as one more."""
    return min(layers + 1, int((layers + 1) * _GPU_SHARE_FOR_WEIGHTS * free_bytes / weight_bytes))


class Weights:
    def __init__(self, file: GgufFile, settings: Settings, repacks: bool = True) -> None:
        """Loads the weights. If it `repacks` them for the CPU's kernels, it reads them all now."""
        self.file, self.dtype = file, settings.dtype
        # torch counts the physical cores that this process may use.
        self.threads = settings.threads or torch.get_num_threads()
        self.gpu_layers = settings.gpu_layers
        if self.gpu_layers is None:
            self.gpu_layers = layers_that_fit(file.layers, file.nbytes, free_gpu_bytes())
        self.flash_attention = settings.flash_attention
        if self.flash_attention is None and self.dtype == "float32":
            self.flash_attention = False  # It would round the cache to 16 bits.
        self.lock = threading.RLock()
        self.handle = load_model(
            os.fsencode(file.parts[0]),
            n_gpu_layers=min(self.gpu_layers, file.layers + 1),
            use_extra_bufts=repacks,
            kv_overrides=_overrides(file),
        )
        if self.handle is None:
            raise KvsiftError(f"llama.cpp cannot load {file.name!r}: {logged_error()}.")
        weakref.finalize(self, api.llama_model_free, self.handle)
        self.vocabulary: int = api.llama_vocab_n_tokens(file.vocabulary)
        self.window: int = api.llama_model_n_swa(self.handle)
        """The sliding layers' window, or 0."""

    def cache_type(self, cache_bits: int | None) -> int:
        return _QUANTISED_CACHES[cache_bits] if cache_bits else CACHE_DTYPES[self.dtype]


def _overrides(file: GgufFile) -> Any:
    """Makes LongRoPE use its long factors, as it does in a context of the model's whole length.

    llama.cpp chooses by each context's size, and a cache moves between contexts of several sizes.
    """
    if "rope_factors_long.weight" not in file.tensors:
        return None
    original = file.setting("rope.scaling.original_context_length")
    if file.setting("context_length") <= original:
        return None
    overrides = (api.llama_model_kv_override * 2)()  # An empty key ends the list.
    overrides[0].key = f"{file.architecture}.rope.scaling.original_context_length".encode()
    overrides[0].tag, overrides[0].value.val_i64 = api.LLAMA_KV_OVERRIDE_TYPE_INT, 1
    return overrides
