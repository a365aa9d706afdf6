"""Computes the shape of each layer's KV cache from a model's configuration, without weights."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from kvsift.cache.snapshot import state_bytes
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.models.pass_through import PassThrough
from kvsift.models.support import without_weights

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_UNUSUAL_SETTINGS = ("kv_lora_rank", "num_kv_shared_layers", "kv_sharing_modes")


class CachedLayer(NamedTuple):
    window: int | None
    heads: int
    numbers: int
    """The key dimension plus the value dimension of one head."""
    quantisable: bool = True
    """As in `LayerSpec`. Only the weights can show that a layer is not."""


def cache_shapes(config: Any, dtype: torch.dtype) -> tuple[list[CachedLayer], int]:
    """Returns the layers that cache keys, and the bytes of the recurrent layers' state."""
    text = config.get_text_config()
    kinds = set(getattr(text, "layer_types", None) or ())
    is_plain = kinds <= _PLAIN_LAYERS and not any(vars(text).get(n) for n in _UNUSUAL_SETTINGS)
    if not is_plain or getattr(text, "is_heterogeneous", False):
        return _trace_shapes(config, dtype)
    query_heads = text.num_attention_heads
    heads = int(getattr(text, "num_key_value_heads", None) or query_heads)
    dim = int(getattr(text, "head_dim", None) or text.hidden_size // query_heads)
    return [CachedLayer(window, heads, 2 * dim) for window in configured_windows(text)], 0


def configured_windows(text_config: Any) -> list[int | None]:
    """Returns each layer's sliding window, or None for a layer with full attention."""
    window, layers = getattr(text_config, "sliding_window", None), text_config.num_hidden_layers
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"] * layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _trace_shapes(config: Any, dtype: torch.dtype) -> tuple[list[CachedLayer], int]:
    """Finds the shapes by running one token through the model on the meta device."""
    model = without_weights(copy.deepcopy(config), dtype, attn_implementation="eager")
    model.set_experts_implementation("batched_mm")  # The others need real routing values.
    cache, state = DynamicCache(config=model.config), PassThrough()
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long, device="meta"), **{CACHE_ARGUMENT: cache})
    state.layers = cache.layers
    layers = []
    layer: Any
    for layer in cache.layers:
        if (keys := getattr(layer, "keys", None)) is not None:
            window, value_dim = getattr(layer, "sliding_window", None), layer.values.shape[-1]
            layers.append(CachedLayer(window, keys.shape[1], keys.shape[-1] + value_dim))
    return layers, state_bytes(state.state_of(0))
