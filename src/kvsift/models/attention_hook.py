"""The attention function that kvsift registers with transformers.

The model is given a cache that stores nothing. Each layer's finished queries, keys and values
arrive here, and go to the handler of the forward pass that is running.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, LlamaModel, PreTrainedConfig

from kvsift.attention.params import AttentionParams
from kvsift.errors import KvsiftError
from kvsift.models.running import Patches

NAME = "kvsift"
CACHE_ARGUMENTS = ("cache", "past_key_values")
CACHE_ARGUMENT = next(
    a for a in CACHE_ARGUMENTS if a in inspect.signature(LlamaModel.forward).parameters
)


@dataclass(frozen=True)
class MaskRequest:
    """Stands in for the model's mask. The real mask is built from the cached positions."""

    window: int | None
    pattern: Callable[..., Tensor]
    chunked: bool = False

    def __getitem__(self, queries: object) -> "MaskRequest":
        """Ignores slicing, which layers that share keys do to take only the last queries."""
        return self


AttentionHandler = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]
"""Takes a layer's index and [rows, heads, new, dim] q, k and v. Returns [rows, new, heads, dim]."""
running_pass: ContextVar[tuple[AttentionHandler, Iterator[int]]] = ContextVar("kvsift pass")
"""The handler of the running forward pass, and the indices of its remaining layers."""
inspector: ContextVar[Callable[[object, dict[str, Any]], None] | None] = ContextVar(
    "kvsift inspector", default=None
)
"""While a model is probed, this receives the mask and options that a handler is not given."""


@contextmanager
def handled_by(handler: AttentionHandler, layers: Sequence[int] = ()) -> Iterator[None]:
    """Sends one forward pass's attention to `handler`, indexed by `layers` or else from 0."""
    token = running_pass.set((handler, iter(layers) if layers else count()))
    try:
        yield
    finally:
        running_pass.reset(token)


def attention_setting(model: nn.Module, name: str) -> Patches:
    candidates = (vars(module).get("config") for module in model.modules())
    configs = {id(config): config for config in candidates if isinstance(config, PreTrainedConfig)}
    return Patches((config, "_attn_implementation_internal", name) for config in configs.values())


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if options.get("dropout"):
        raise KvsiftError("The model is in training mode, with dropout. Call model.eval() first.")
    scale = options.get("scaling")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    window = getattr(attention_mask, "window", None)
    params = scale, window, options.get("softcap"), options.get("s_aux")
    if "kvsift_compiled" in options:
        return torch.ops.kvsift.attend(query, key, value, *params), None
    if check := inspector.get():
        check(attention_mask, options)
    chunked = getattr(attention_mask, "chunked", False)
    return _attend(query, key, value, *params, chunked), None


def _attend(query: Tensor, key: Tensor, value: Tensor, *params: Any) -> Tensor:
    if (current := running_pass.get(None)) is None:
        raise KvsiftError(
            "Another thread began to sift this model's attention in the middle of this call. "
            "Open the sift block before starting the threads."
        )
    handler, layers = current
    return handler(next(layers), query, key, value, AttentionParams(*params))


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **extra: Any) -> Any:
    chunk = getattr(extra.get("config"), "attention_chunk_size", None)
    return MaskRequest(local_size, mask_function, chunked=bool(chunk) and chunk == local_size)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)

# To the compiler, attention is one opaque operator. So a compiled layer does not depend on the
# cache, and one graph serves every layer, budget and length.
_library = torch.library.Library(NAME, "DEF")
_library.define(
    "attend(Tensor query, Tensor key, Tensor value, float scale, int? window, float? softcap, "
    "Tensor? sinks) -> Tensor"
)
_library.impl("attend", lambda *args: _attend(*args).contiguous(), "CompositeExplicitAutograd")


def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    rows, heads, new, _width = query.shape
    return query.new_empty(rows, new, heads, value.shape[-1])


torch.library.register_fake(f"{NAME}::attend", _output_like, lib=_library)
