"""Predicts the peak memory of one sequence's tensors, from a model's configuration alone."""

from dataclasses import dataclass
from math import inf
from typing import Any

import torch

from kvsift.attention.torch_prefill import weights_per_block
from kvsift.cache.block_pool import BLOCK_SIZE
from kvsift.engine.memory import Footprint, MemoryPlan
from kvsift.engine.prompt import REPLAY_TOKENS
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorer import QUESTION_TOKENS
from kvsift.models.support import without_weights
from kvsift.models.tuning import mlp_tokens
from kvsift.native.int16 import convertible
from kvsift.paged.uncut_prefill import uncut_pass_tokens
from kvsift.probe.cache_shapes import CachedLayer, cache_shapes

_FLOAT32 = 4


@dataclass(frozen=True, kw_only=True)
class Sizes(MemoryPlan):
    """The dimensions of a model that its memory depends on."""

    layers: list[CachedLayer]
    state_bytes: int
    width: int
    query_heads: int
    mlp: int
    vocabulary: int
    itemsize: int
    device: torch.device

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype, device: torch.device) -> "Sizes | None":
        """Returns None if the configuration does not give the sizes."""
        text = config.get_text_config()
        try:
            (layers, state_bytes), width = cache_shapes(config, dtype), text.hidden_size
            mlp = vars(text).get("moe_intermediate_size") or vars(text).get("intermediate_size")
            sizes = cls(
                layers=layers,
                state_bytes=state_bytes,
                width=width,
                query_heads=text.num_attention_heads,
                mlp=int(mlp or 4 * width),
                vocabulary=text.vocab_size,
                itemsize=dtype.itemsize,
                device=device,
            )
        except (AttributeError, RuntimeError, TypeError, ValueError):
            return None
        return sizes if sizes.layers else None

    @property
    def kv_heads(self) -> list[int]:
        return [layer.heads for layer in self.layers]

    def schedule(self, policy: Policy, context: int | None = None) -> CutSchedule:
        bits = policy.mode.cache_bits
        layer_bytes = tuple(layer.heads * self._slot_bytes(layer, bits) for layer in self.layers)
        return CutSchedule(policy, layer_bytes, context)

    def footprint(self, policy: Policy, tokens: int, answer: int = 2) -> Footprint:
        mode, schedule = policy.mode, self.schedule(policy)
        last, kept = (
            schedule.held(tokens),
            schedule.held(tokens, wide=answer > 1 or bool(mode.chunk)),
        )
        new = min(tokens, mode.chunk + QUESTION_TOKENS) if mode.chunk else tokens
        if not (self.state_bytes or any(tokens >= (layer.window or inf) for layer in self.layers)):
            new = min(new, uncut_pass_tokens(policy, self.device) or new)
        keys = min(tokens, kept + new)
        cache, wide = self.held(last, mode.cache_bits), self.held(kept, mode.cache_bits)
        survivors = self.held(kept) if kept < tokens else wide
        if new < tokens and policy.shares_across_layers:
            survivors += wide  # The layers not yet reached hold what the last chunk kept.
        working = _one_layer(self, policy, new, keys, kept)
        reading = survivors + working
        if schedule.replays(tokens):
            again = min(new, REPLAY_TOKENS)
            replaying = _one_layer(self, policy, again, keys + again, kept)
            reading = self.held(keys) + max(working, replaying)
        room = answer + BLOCK_SIZE // 2
        if mode.hold:
            room = min(room, schedule.stride + BLOCK_SIZE // 2)
        written = cache + (room + BLOCK_SIZE // 2) * schedule.token_bytes
        # Eviction while decoding builds the new blocks beside the old.
        copies = 2.5 if mode.hold and answer > room else 1 + 1 / len(self.layers)
        decoding = int(copies * written) + 2 * _FLOAT32 * self.vocabulary
        if last < kept:  # A late cut holds the wide cache, the kept tokens and their copy.
            decoding = max(decoding, wide + int(1.5 * self.held(last)))
        state = self.state_bytes  # Decoding holds the prompt's state as well as the current one.
        return Footprint(cache, wide, reading + state, decoding + 2 * state, state)

    def peak_with_store(self, policy: Policy, tokens: int, new: int) -> int:
        """Returns the peak of a prompt that goes through the store, `new` tokens in each pass."""
        kept = self.schedule(policy).held(tokens, wide=True)
        # A cut holds its tokens twice, and a layer is held twice as the new tokens join it.
        one_layer = self.held(tokens) // len(self.layers)
        working = _one_layer(self, policy, min(new, tokens), tokens, kept)
        return 2 * self.held(kept) + one_layer + working + 3 * self.state_bytes

    def held(self, tokens: int, bits: int | None = None) -> int:
        """Returns the bytes of a cache of `tokens`, with their positions."""
        return sum(
            min(tokens, layer.window or tokens)
            * layer.heads
            * (self._slot_bytes(layer, bits) + _FLOAT32)
            for layer in self.layers
        )

    def _slot_bytes(self, layer: CachedLayer, bits: int | None) -> int:
        if bits and layer.quantisable:
            return layer.numbers * bits // 8 + 2
        return layer.numbers * self.itemsize


def _one_layer(sizes: Sizes, policy: Policy, new: int, keys: int, kept: int) -> int:
    """Returns a layer's peak working memory, when `new` tokens attend to `keys` in all."""
    heads = max(layer.heads for layer in sizes.layers)
    dim = max(layer.numbers for layer in sizes.layers) // 2
    states = new * sizes.itemsize * sizes.width
    queries = new * sizes.itemsize * sizes.query_heads * dim
    one_key = sizes.itemsize * heads * dim
    # The embeddings and the layer's input stay alive throughout, as do the rotary tables.
    always = 2 * states + 2 * new * sizes.itemsize * dim
    rotating = states + 4 * queries + 2 * new * one_key
    scoring = 0
    if policy.scorer is not None and kept < keys:
        window = _FLOAT32 * sizes.query_heads * min(new, policy.scorer.window) * keys
        scoring = window + 2 * _FLOAT32 * heads * dim * keys
    if {"received", "replayed"} & set(policy.needs):
        weights = sizes.query_heads // heads * new * keys
        scoring = max(scoring, _FLOAT32 * min(weights, 2 * weights_per_block(sizes.device)))
    attending = states + 2 * queries + 2 * (new + keys) * one_key + scoring
    # In 16 bits a norm works on two float32 copies.
    norming = states + 2 * _FLOAT32 * new * sizes.width + states * (sizes.itemsize < _FLOAT32)
    block = min(new, mlp_tokens(sizes.device))
    hidden = 3 * block * sizes.itemsize * sizes.mlp
    mixing = 2 * states + max(hidden + states * (new - block) // new, 2 * states)
    return always + max(rotating, attending, norming, mixing)


def weight_bytes(config: Any, dtype: torch.dtype, quantize: str | None) -> int:
    model = without_weights(config, dtype)
    total = sum(parameter.nbytes for parameter in model.parameters())
    if quantize is None:
        return total
    if quantize == "int16":
        embeddings = model.get_input_embeddings().weight  # A tied head adds an int16 copy.
        weights = [linear.weight for linear in convertible(model)]
        return total + sum(w.nbytes // (2 if w is embeddings else -2) for w in weights)
    # Embeddings and the output layer stay whole. In 4 bits, each 64 weights share a float32 scale.
    head = model.get_output_embeddings()
    linears = (m for m in model.modules() if isinstance(m, torch.nn.Linear) and m is not head)
    saved = dtype.itemsize - {"8bit": 1, "4bit": 0.5 + _FLOAT32 / 64}[quantize]
    return total - int(saved * sum(linear.weight.numel() for linear in linears))
