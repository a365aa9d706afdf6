"""Reads from a model's configuration whether kvsift supports it, and how long its context is."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from kvsift.errors import KvsiftError
from kvsift.eviction.options import Mode
from kvsift.text.prompts import Prompts


def model_class_of(config: Any) -> Any:
    """Returns the transformers class for this configuration, or None if it generates no text."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = type(config)
    return next((mapping[kind] for mapping in (causal, multimodal) if kind in mapping), None)


def auto_class_of(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def without_weights(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    with torch.device("meta"):
        return auto_class_of(config).from_config(config, dtype=dtype, **options)


_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_ATTENTION_LAYERS |= {"hybrid", "hybrid_sliding"}  # These also have a recurrent state.
_OTHER_LAYERS = {"linear_attention", "conv", "moe", "mlp"}
_CHARACTERS_PER_TOKEN = 8  # This is twice the average in prose.


class ContextError(KvsiftError):
    """A prompt is too long for the model."""


class CannotEvictError(KvsiftError):
    """kvsift cannot evict from this model, which can still run on transformers' cache."""


def unsupported(config: Any, reason: str) -> KvsiftError:
    return CannotEvictError(
        f"kvsift cannot evict from {config.model_type} models: {reason}. "
        "The policy full, and repetition, work on any causal model."
    )


def require_decoder_only(config: Any) -> None:
    if config.is_encoder_decoder:
        raise KvsiftError(
            f"kvsift cannot run {config.model_type} models: it has an encoder, and only "
            "decoder-only models are supported."
        )


def require_supported(config: Any, model_class: Any) -> None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    require_decoder_only(config)
    if others := kinds - _ATTENTION_LAYERS - _OTHER_LAYERS:
        raise unsupported(config, f"it has {' and '.join(sorted(others))} layers")
    if kinds and kinds.isdisjoint(_ATTENTION_LAYERS):
        raise unsupported(config, "it has only recurrent layers, and so no keys")
    if not (model_class._supports_attention_backend or model_class._can_set_attn_implementation()):
        raise unsupported(config, "its attention bypasses transformers' attention interface")


@dataclass(frozen=True)
class Context:
    """A model's context length, and the lengths at which its rotary embedding changes."""

    length: int | None
    rope_switch: int | None
    """LongRoPE (Phi-3) rotates a sequence longer than this differently, from its first token."""
    rope_stretch: int | None
    """Past this length, dynamic RoPE scaling depends on where each forward pass ends."""
    can_renumber: bool = True

    @classmethod
    def of(cls, config: Any) -> "Context":
        text = config.get_text_config()
        length = getattr(text, "max_position_embeddings", None)
        rope = getattr(text, "rope_parameters", None) or {}
        kind, original = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        stretch = length if kind == "dynamic" else None
        if length and kind in ("yarn", "dynamic", "linear"):
            length = max(length, int((original or length) * (rope.get("factor") or 1)))
        return cls(length, original if kind == "longrope" else None, stretch)

    @property
    def has_varying_rope(self) -> bool:
        """Whether a token's rotation can depend on the sequence's length."""
        return self.rope_switch is not None or self.rope_stretch is not None

    def under(self, mode: Mode) -> "Context":
        return dataclasses.replace(self, length=None) if mode.renumber else self

    def require_fits(self, tokens: int, counted_all: bool = True) -> None:
        if tokens == 0:
            raise KvsiftError("The prompt has no tokens.")
        if self.length is not None and tokens > self.length:
            other = "use a model with a longer one"
            advice = f"{other}, or read it with renumber" if self.can_renumber else f"or {other}"
            raise ContextError(
                f"The prompt has {'' if counted_all else 'over '}{tokens:,} tokens, past the "
                f"model's context of {self.length:,}. Shorten it, {advice}."
            )

    def require_plausible_length(self, texts: list[str], prompts: Prompts) -> None:
        """Refuses a huge prompt before all of it is tokenised."""
        if self.length is not None and sum(map(len, texts)) > _CHARACTERS_PER_TOKEN * self.length:
            self.require_fits(max(1, prompts.fewest_tokens(texts, self.length)), counted_all=False)

    def fitting_new_tokens(self, tokens: int, new_tokens: int) -> int:
        """Returns how many of `new_tokens` fit after `tokens`. The last is never fed back in."""
        room = None if self.length is None else self.length - tokens + 1
        return new_tokens if room is None else max(1, min(new_tokens, room))

    def crosses_rope_switch(self, shorter: int, longer: int) -> bool:
        return self.rope_switch is not None and shorter <= self.rope_switch < longer

    def can_resume(self, cached: int, total: int) -> bool:
        """Returns whether prefilling a prompt in two passes rotates its keys as one would."""
        return not self.crosses_rope_switch(cached, total) and total <= (self.rope_stretch or total)

    def keeps_its_rotation(self, tokens: int, new_tokens: int) -> bool:
        """Returns whether a prompt's keys stay valid to its answer's end, in any passes."""
        return self.can_resume(tokens, tokens + self.fitting_new_tokens(tokens, new_tokens) - 1)

    def new_tokens_in_one_rotation(self, tokens: int, new_tokens: int) -> int:
        """Returns how many of `new_tokens` can follow a prompt before its rotation changes."""
        changes = [n for n in (self.rope_switch, self.rope_stretch) if n and tokens <= n]
        return min([new_tokens, *(change - tokens + 1 for change in changes)])

    def has_room_for_a_guide(self, tokens: int, guide: int) -> bool:
        total = tokens + guide
        return total <= (self.length or total) and self.can_resume(tokens, total)

    def require_one_rotation(self, lengths: list[int], steps: int) -> None:
        """Refuses rows that need different LongRoPE rotations, since a batch has only one."""
        shortest, longest = min(lengths), max(lengths)
        if shortest < longest and self.crosses_rope_switch(shortest, longest + steps):
            raise KvsiftError(
                f"This model's longrope rotation changes past {self.rope_switch:,} tokens, and the "
                "rows of this batch would lie on both sides of that. Run them one at a time."
            )
