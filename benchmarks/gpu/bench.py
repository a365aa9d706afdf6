"""A random model shaped like Llama-3-8B, and the ways in which it is timed."""

from collections.abc import Callable
from functools import cached_property
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

import kvsift
from benchmarks.meters import now
from kvsift.models.attention_hook import CACHE_ARGUMENT

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072 + 1024,
}
LONGEST_HEAD = 7
"""In budgets. A trained model's longest head holds 5 to 11."""
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Bench:
    def __init__(self, device: str, config: dict[str, int] = LLAMA_8B, shrink: int = 1) -> None:
        """Every count of tokens is divided by `shrink`, for a trial of the benchmark itself."""
        torch.manual_seed(0)
        self.device, self._shrink = torch.device(device), shrink
        with self.device:
            llama = AutoConfig.for_model("llama", **config)
            self.model: Any = AutoModelForCausalLM.from_config(llama, dtype=torch.bfloat16).eval()
        self.longest_head = self._make_heads_unequal()

    def tokens(self, count: int) -> int:
        return max(2, count // self._shrink)

    def budget(self, tokens: int = 512) -> int:
        return max(64, self.tokens(tokens))

    def ids(self, rows: int, tokens: int) -> Tensor:
        shape = rows, self.tokens(tokens)
        return torch.randint(1, self.model.config.vocab_size, shape, device=self.device)

    def seconds(self, work: Callable[[], object], times: int = 3) -> float:
        """The median, after a run that pays the costs of first use."""
        spent = []
        for _ in range(1 + times):
            start = now(self.device)
            work()
            spent.append(now(self.device) - start)
        return median(spent[1:])

    def prefill(self, ids: Tensor, policy: str = "auto", **mode: Any) -> kvsift.Cache:
        with kvsift.sift(self.model, policy, budget=self.budget(), **mode) as cache:
            self.model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        return cache

    def stock_seconds(self, ids: Tensor, times: int = 3) -> float:
        """To the first token, at the better of cuDNN's attention on and off."""

        def prefill() -> None:
            self.model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: DynamicCache()})

        with sdpa_kernel(_NOT_CUDNN):
            without = self.seconds(prefill, times)
        return min(without, self.seconds(prefill, times))

    def least_step_seconds(self, rows: int, tokens: float) -> float:
        """The limit: reading the weights once, and each row's cache of `tokens` a head."""
        config, embeddings = self.model.config, self.model.get_input_embeddings().weight
        weights = sum(own.nbytes for own in self.model.parameters()) - embeddings.nbytes
        vectors = 2 * config.num_hidden_layers * config.num_key_value_heads
        cache = rows * tokens * vectors * config.head_dim * embeddings.itemsize
        return (weights + cache) / self._bytes_per_second

    @cached_property
    def _bytes_per_second(self) -> float:
        buffer = torch.rand(2**30 // self._shrink**2, device=self.device)
        return buffer.nbytes / self.seconds(buffer.sum, 9)

    def _make_heads_unequal(self) -> float:
        """Sharpen some heads and flatten others, until `auto` treats them as it does real ones."""
        ids, layers = self.ids(1, 8192), self.model.model.layers
        heads = self.model.config.num_key_value_heads
        gains = (0.05 * torch.randn(len(layers), heads, 1, device=self.device)).exp()
        for _ in range(30):
            cache = self.prefill(ids)
            longest = max(cache.kept_positions(at).shape[1] for at in range(len(layers)))
            if longest >= LONGEST_HEAD * self.budget():
                break
            for layer, gain in zip(layers, gains, strict=True):
                layer.self_attn.q_proj.weight.data.view(heads, -1).mul_(gain)
        return longest / self.budget()
