"""The most memory that one sequence's tensors will hold, from a model's configuration alone."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from kvsift.attention.torch_prefill import weights_per_block
from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.replay import REPLAY_TOKENS
from kvsift.eviction.mode import DEFAULT_CHUNK, Mode
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import QUESTION_TOKENS
from kvsift.models.tuning import mlp_tokens
from kvsift.native.int16 import convertible

_FLOAT32 = 4
_SAFE_SHARE = 0.6  # Of free memory. Allocators hold more than the tensors do.


@dataclass(frozen=True, kw_only=True)
class Sizes:
    windows: list[int | None]
    """Each layer's sliding window."""
    width: int
    query_heads: int
    heads: int
    dim: int
    mlp: int
    vocabulary: int
    number: int
    """The bytes of one."""
    device: torch.device

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, device: torch.device) -> "Sizes | None":
        """None where the layers differ in size, and only the loaded model can tell."""
        text = config.get_text_config()
        try:
            query_heads, width = text.num_attention_heads, text.hidden_size
            mlp = getattr(text, "moe_intermediate_size", None) or getattr(
                text, "intermediate_size", 4 * width
            )
            return cls(
                windows=configured_windows(text),
                width=width,
                query_heads=query_heads,
                heads=int(getattr(text, "num_key_value_heads", None) or query_heads),
                dim=int(getattr(text, "head_dim", None) or width // query_heads),
                mlp=int(mlp),
                vocabulary=text.vocab_size,
                number=dtype.itemsize,
                device=device,
            )
        except (AttributeError, RuntimeError, TypeError):
            return None

    def token_bytes(self, bits: int | None) -> int:
        """In all the layers."""
        vector = self.dim * bits // 8 + 1 if bits else self.dim * self.number
        return 2 * len(self.windows) * self.heads * vector


def configured_windows(text_config: Any) -> list[int | None]:
    window, layers = getattr(text_config, "sliding_window", None), text_config.num_hidden_layers
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"] * layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


class Footprint(NamedTuple):
    """In bytes, above the weights."""

    cache: int
    """Once the prompt is cut."""
    held: int
    """Until a late cut, if there is one."""
    reading: int
    decoding: int

    @property
    def peak(self) -> int:
        return max(self.reading, self.decoding)


def footprint(sizes: Sizes, policy: Policy, tokens: int, answer: int = 2) -> Footprint:
    mode, per_token = policy.mode, sizes.token_bytes(policy.mode.cache_bits)
    last = policy.tokens(tokens, per_token)
    kept = policy.first_stage(None).tokens(tokens, per_token) if answer > 1 or mode.chunk else last
    new = min(tokens, mode.chunk + QUESTION_TOKENS) if mode.chunk else tokens
    keys = min(tokens, kept + new)

    def held(count: float, size: int = per_token) -> int:
        reach = sum(min(count, window or count) for window in sizes.windows)
        return int(reach * (size / len(sizes.windows) + _FLOAT32 * sizes.heads))

    whole_precision = sizes.token_bytes(None) if kept < tokens else per_token
    survivors = held(kept, whole_precision)
    if new < tokens and policy.shares_across_layers:
        survivors += held(kept)  # The layers not yet reached hold what the last chunk kept.
    reading = survivors + _one_layer(sizes, policy, new, keys, kept)
    if policy.replays(tokens, per_token):
        again = min(new, REPLAY_TOKENS)
        replaying = _one_layer(sizes, policy, again, keys + again, kept)
        first = _one_layer(sizes, policy, new, keys, kept)
        reading = held(keys, sizes.token_bytes(None)) + max(first, replaying)
    room = answer + BLOCK_SIZE // 2
    if mode.hold:
        room = min(room, policy.stride(per_token) + BLOCK_SIZE // 2)
    written = held(last) + (room + BLOCK_SIZE // 2) * per_token
    # Eviction while decoding builds the new blocks beside the old.
    copies = 2.5 if mode.hold and answer > room else 1 + 1 / len(sizes.windows)
    decoding = int(copies * written) + 2 * _FLOAT32 * sizes.vocabulary
    if last < kept:  # The wide cache, then the survivors and their copy.
        decoding = max(decoding, held(kept) + int(1.5 * held(last, sizes.token_bytes(None))))
    return Footprint(held(last), held(kept), reading, decoding)


def _one_layer(sizes: Sizes, policy: Policy, new: int, keys: int, kept: int) -> int:
    """The busiest moment of a layer that takes `new` tokens to `keys` in all."""
    states, queries = (new * sizes.number * n for n in (sizes.width, sizes.query_heads * sizes.dim))
    one_key = sizes.number * sizes.heads * sizes.dim
    # The embeddings and the layer's input stay alive throughout, as do the rotary tables.
    always = 2 * states + 2 * new * sizes.number * sizes.dim
    rotating = states + 4 * queries + 2 * new * one_key
    scoring = 0
    if policy.scorer is not None and kept < keys:
        window = _FLOAT32 * sizes.query_heads * min(new, policy.scorer.window) * keys
        scoring = window + 2 * _FLOAT32 * sizes.heads * sizes.dim * keys
    if {"received", "replayed"} & set(policy.needs):
        weights = sizes.query_heads // sizes.heads * new * keys
        scoring = max(scoring, _FLOAT32 * min(weights, 2 * weights_per_block(sizes.device)))
    attending = states + 2 * queries + 2 * (new + keys) * one_key + scoring
    # In 16 bits a norm works on two float32 copies.
    norming = states + 2 * _FLOAT32 * new * sizes.width + states * (sizes.number < _FLOAT32)
    block = min(new, mlp_tokens(sizes.device))
    hidden = 3 * block * sizes.number * sizes.mlp
    mixing = 2 * states + max(hidden + states * (new - block) // new, 2 * states)
    return always + max(rotating, attending, norming, mixing)


def chunked_to_fit(sizes: Sizes, policy: Policy, tokens: int, free: int) -> Mode:
    """The policy's own mode if the prompt fits `free` bytes, or if chunks would not help."""

    def peak(mode: Mode) -> int:
        return footprint(sizes, dataclasses.replace(policy, mode=mode), tokens).peak

    if peak(policy.mode) <= _SAFE_SHARE * free:
        return policy.mode
    # Longer chunks lose less, and keep a GPU busier.
    modes = [dataclasses.replace(policy.mode, chunk=DEFAULT_CHUNK * n) for n in (8, 4, 2, 1)]
    mode = next((mode for mode in modes if peak(mode) <= _SAFE_SHARE * free), modes[-1])
    return mode if peak(mode) < peak(policy.mode) else policy.mode


def weight_bytes(config: Any, dtype: torch.dtype, quantize: str | None) -> int:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    total = sum(parameter.nbytes for parameter in model.parameters())
    if quantize is None:
        return total
    if quantize == "int16":
        embeddings = model.get_input_embeddings().weight  # They stay, even if the output's are tied.
        weights = [own.weight for own in convertible(model)]
        return total + sum(own.nbytes // (2 if own is embeddings else -2) for own in weights)
    # Embeddings and the output layer stay whole. In 4 bits, each 64 weights share a float32 scale.
    head = model.get_output_embeddings()
    linears = (m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
    saved = dtype.itemsize - {"8bit": 1, "4bit": 0.5 + _FLOAT32 / 64}[quantize]
    return total - int(saved * sum(linear.weight.numel() for linear in linears))
