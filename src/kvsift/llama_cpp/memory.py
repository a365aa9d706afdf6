"""Predicts the memory of llama.cpp's contexts, and of one sequence on its way through them."""

from collections.abc import Callable

import torch

from kvsift.engine.memory import Footprint, MemoryPlan
from kvsift.engine.prompt import REPLAY_TOKENS
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.eviction.scorer import QUESTION_TOKENS
from kvsift.llama_cpp.context import BATCH_TOKENS, CELL_MULTIPLE, ContextSpec
from kvsift.llama_cpp.probe import Geometry
from kvsift.llama_cpp.weights import Weights

CPU = torch.device("cpu")
_FLOAT32 = 4


def with_spare(cells: int) -> int:
    """Returns the cells to give a decoding context, so that a next turn often fits it too."""
    return _rounded_up(cells + cells // 8)


def _rounded_up(cells: int) -> int:
    return -(-cells // CELL_MULTIPLE) * CELL_MULTIPLE


class LlamaMemory(MemoryPlan):
    device = CPU

    def __init__(self, weights: Weights, geometry_of: Callable[[int | None], Geometry]) -> None:
        self._weights, self._geometry_of, file = weights, geometry_of, weights.file
        self.state_bytes = geometry_of(None).fixed_bytes
        self._width, self._query_heads = file.setting("embedding_length"), 1
        for layer in geometry_of(None).layers:
            self._query_heads = max(self._query_heads, layer.query_heads)
        experts = max(1, file.setting("expert_used_count"))
        self._mlp = max(
            (
                t.shape[1] * min(experts, t.shape[2])
                for n, t in file.tensors.items()
                if "ffn_up" in n
            ),
            default=4 * self._width,
        )

    @property
    def kv_heads(self) -> list[int]:
        return [layer.heads for layer in self._geometry_of(None).layers]

    def schedule(self, policy: Policy, context: int | None = None) -> CutSchedule:
        return CutSchedule(policy, self._geometry_of(policy.mode.cache_bits).layer_bytes, context)

    def context_bytes(self, spec: ContextSpec, geometry: Geometry) -> int:
        """Returns the bytes of a context's caches, and of the buffers of its forward pass."""
        cells = _rounded_up(max(spec.cells, spec.batch_tokens))
        cache = cells * spec.packing.streams * sum(geometry.layer_bytes)
        # Without flash attention, a pass holds every attention weight of a layer.
        per_pair = _FLOAT32 * (1 + self._query_heads) if spec.flash_attention is False else 2
        per_token = _FLOAT32 * (3 * self._mlp + 4 * self._width) + per_pair * cells
        logits = 2 * _FLOAT32 * self._weights.vocabulary * max(spec.outputs, spec.slots)
        return cache + spec.slots * geometry.fixed_bytes + spec.batch_tokens * per_token + logits

    def footprint(self, policy: Policy, tokens: int, answer: int = 2) -> Footprint:
        mode, schedule = policy.mode, self.schedule(policy)
        geometry, token_bytes = self._geometry_of(mode.cache_bits), schedule.token_bytes
        last, wide = schedule.kept(tokens), schedule.kept(tokens, answer > 1 or bool(mode.chunk))

        def context(cells: int, batch_tokens: int = BATCH_TOKENS, slots: int = 1) -> int:
            spec = ContextSpec(
                cells=geometry.cells_for(cells, tokens),
                type=geometry.type,
                flash_attention=self._weights.flash_attention,
                batch_tokens=batch_tokens,
                slots=slots,
            )
            return self.context_bytes(spec, geometry)

        if policy.scorer is None:  # One context prefills and decodes.
            reading = decoding = context(with_spare(tokens + answer), slots=2)
        else:
            new = min(tokens, mode.chunk + QUESTION_TOKENS) if mode.chunk else tokens
            cells = min(tokens, wide + new) + schedule.replays(tokens) * min(new, REPLAY_TOKENS)
            # A cut holds the kept rows twice, and several float32 copies of one layer.
            scoring = max(
                (
                    5 * layer.heads * layer.key_dim + 2 * layer.query_heads * policy.scorer.window
                    for layer in geometry.layers
                ),
                default=0,
            )
            reading = context(cells) + 2 * wide * token_bytes + _FLOAT32 * cells * scoring
            peak = max(wide, schedule.peak_tokens(tokens, answer))
            decoding = context(with_spare(peak), batch_tokens=1) + 2 * peak * token_bytes
            if last < wide or mode.hold:
                decoding += context(peak, QUESTION_TOKENS)
        fixed = geometry.fixed_bytes
        return Footprint(
            last * token_bytes, wide * token_bytes, reading + fixed, decoding + fixed, fixed
        )
