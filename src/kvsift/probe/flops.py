"""Counts the FLOPs of a prefill's matrix products and attention, by formula."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from kvsift.models.capture import text_layers
from kvsift.probe.cache_shapes import configured_windows


@dataclass(frozen=True, kw_only=True)
class Flops:
    per_token: list[int]
    """Each layer's FLOPs in its weights."""
    per_pair: list[int]
    """Each layer's FLOPs for one query and one key."""
    windows: list[int | None]
    qkv_projection: int
    head: int
    """The FLOPs of one token's logits."""

    @classmethod
    def of(cls, model: Any) -> "Flops":
        config = model.config.get_text_config()
        layers = text_layers(model)
        active = getattr(config, "num_experts_per_tok", 1)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
        heads = getattr(config, "num_attention_heads", 0)
        # `vars` avoids the attribute, which has no single value if the layers' head sizes differ.
        dim = vars(config).get("head_dim") or config.hidden_size // max(1, heads)
        attending = "full", "sliding", "chunked", "hybrid"
        kv_heads = vars(config).get("num_key_value_heads") or heads
        return cls(
            per_token=[2 * _weights_used(layer, active) for layer in layers],
            per_pair=[4 * heads * dim * kind.startswith(attending) for kind in kinds],
            windows=configured_windows(config),
            qkv_projection=2 * config.hidden_size * dim * (heads + 2 * kv_heads),
            head=2 * config.hidden_size * config.vocab_size,
        )

    def prefill(self, tokens: int, layers: int | None = None) -> int:
        """Returns the FLOPs of a whole prefill and its last logits, or of its first `layers`."""
        return (self.head if layers is None else 0) + self.forward(tokens, 0, layers)

    def forward(self, tokens: int, past: int, layers: int | None = None) -> int:
        """Returns the FLOPs of `tokens` in the layers, after a cache of `past` tokens."""
        total = 0
        for layer, window in enumerate(self.windows[: len(self.per_token)][:layers]):
            pairs = _pairs(past + tokens, window) - _pairs(past, window)
            total += self.per_token[layer] * tokens + self.per_pair[layer] * pairs
        return total

    def early_chunk(self, tokens: int, past: int) -> int:
        """Returns the FLOPs of a chunk that stops at the last layer's queries, keys and values."""
        return self.forward(tokens, past, len(self.per_token) - 1) + self.qkv_projection * tokens


def _pairs(tokens: int, window: int | None) -> int:
    reach = min(tokens, window or tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach


def _weights_used(layer: nn.Module, active_experts: int) -> int:
    """Returns how many of the layer's weights one token is multiplied by."""
    total = 0
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear):  # Its weight may be packed by a quantiser.
            total += module.in_features * module.out_features
            continue
        for weight_name, weight in module.named_parameters(recurse=False):
            if weight.ndim == 3 and "expert" in name:
                total += weight[0].numel() * active_experts
            elif weight.ndim == 2 and "bias" not in weight_name:
                total += weight.numel()
    return total
