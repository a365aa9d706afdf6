"""The attention function that transformers calls, and a way to run a model through it.

The model is given a cache that stores nothing. Its finished queries, keys and values arrive here,
layer by layer, and go to the visitor of the running call.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import transformers
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, LlamaModel, PreTrainedConfig

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_decode import attend_step
from kvsift.errors import KvsiftError
from kvsift.models.patches import Patches

_NAME = "kvsift"
CACHE_ARGUMENTS = ("cache", "past_key_values")
CACHE_ARGUMENT = next(
    a for a in CACHE_ARGUMENTS if a in inspect.signature(LlamaModel.forward).parameters
)


@dataclass(frozen=True)
class MaskRequest:
    """Stands where the model expects its mask. The real one comes from the slots' positions."""

    window: int | None
    pattern: Callable[..., Tensor]


class Visitor(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        """Attend for the next layer: [rows, heads, new, dim] -> [rows, new, query heads, dim]."""


class PassThrough(transformers.Cache):
    """Has no layers, so a model that keeps any other state in its cache fails, and is refused."""

    def __init__(self) -> None:
        super().__init__(layers=[])

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return key_states, value_states


_visitor: ContextVar[Visitor] = ContextVar("kvsift visitor")
# Set only while a model is probed, to see the arguments that a visitor is spared.
inspector: ContextVar[Callable[[object, dict[str, Any]], None] | None] = ContextVar(
    "kvsift inspector", default=None
)


def current_visitor() -> Any:
    visitor = _visitor.get(None)
    if visitor is None:
        raise KvsiftError(
            "Another thread began to sift this model's attention in the middle of this call. "
            "Open the sift block before starting the threads."
        )
    return visitor


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRequest | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("dropout"):
        raise KvsiftError("The model is in training mode, with dropout. Call model.eval() first.")
    scale = options.get("scaling")
    rule = AttentionParams(
        query.shape[-1] ** -0.5 if scale is None else scale,
        getattr(attention_mask, "window", None),
        options.get("softcap"),
        options.get("s_aux"),
    )
    # A compiled layer is handed its storage, so that one graph serves every layer.
    if "kvsift_step" in options:
        now, pages = options["kvsift_step"]
        return attend_step(query, key, value, now, pages, rule), None
    if check := inspector.get():
        check(attention_mask, options)
    return current_visitor()(query, key, value, rule), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Any:
    return MaskRequest(local_size, mask_function)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


def attention_setting(model: nn.Module, name: str) -> Patches:
    configs = {
        id(config): config
        for module in model.modules()
        if isinstance(config := vars(module).get("config"), PreTrainedConfig)
    }
    return Patches((c, "_attn_implementation_internal", name) for c in configs.values())


class ModelRunner:
    """Runs a model with kvsift's attention. Between calls the model is as it was."""

    def __init__(self, model: nn.Module) -> None:
        self._forward = model.forward
        self._takes = inspect.signature(model.forward).parameters
        self.patches = attention_setting(model, _NAME)
        self._cache = PassThrough()

    def run(
        self,
        visitor: Visitor,
        ids: Tensor,
        positions: Tensor,
        logits: int = 1,
        hidden_states: bool = False,
        cache: PassThrough | None = None,
    ) -> Any:
        """ids and positions are [rows, new]. The output holds the last `logits` logits."""
        arguments: dict[str, Any] = {CACHE_ARGUMENT: self._cache if cache is None else cache}
        if "logits_to_keep" in self._takes:
            arguments["logits_to_keep"] = logits
        if hidden_states:
            arguments["output_hidden_states"] = True
        token = _visitor.set(visitor)
        try:
            with self.patches:
                return self._forward(
                    input_ids=ids,
                    position_ids=positions,
                    use_cache=True,
                    return_dict=True,
                    **arguments,
                )
        finally:
            _visitor.reset(token)
