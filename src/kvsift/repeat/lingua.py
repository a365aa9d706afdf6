"""Runs LLMLingua's prompt compression on a model that kvsift loads."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvsift.errors import require_extra
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from kvsift.models.attention_hook import CACHE_ARGUMENT
from kvsift.models.running import running
from kvsift.probe.flops import Flops

_SEGMENT = 200  # LLMLingua's default.


def open_compressor(name: str, device: str) -> TransformersCheckpoint:
    require_extra("LLMLingua", "llmlingua", "llmlingua")
    return TransformersCheckpoint.open(name, device=device)


class Compressor:
    def __init__(self, name: str, device: torch.device) -> None:
        checkpoint = open_compressor(name, str(device))
        from llmlingua import PromptCompressor

        self.model, self._tokenizer = checkpoint.load_module(), checkpoint.prompts.tokenizer
        self.flops = Flops.of(self.model)
        self._tokenizer.model_max_length = 2**30  # LLMLingua windows long texts itself.
        # Skip the constructor, which trusts remote code and downloads a tokenizer to print costs.
        self._lingua = PromptCompressor.__new__(PromptCompressor)
        vars(self._lingua).update(
            model=self._forward,
            tokenizer=self._tokenizer,
            oai_tokenizer=self._tokenizer,
            device=device,
            max_position_embeddings=checkpoint.context.length,
            use_llmlingua2=False,
            context_idxs=[],
            cache_bos_num=10,
            prefix_bos_num=100,
        )

    def __call__(self, text: str, rate: float) -> str:
        tokens = len(self._tokenizer.encode(text, add_special_tokens=False))
        if tokens < 3:
            return text
        # LLMLingua leaves a last, partial segment uncompressed, so make the segments near equal.
        segment = tokens // -(-tokens // _SEGMENT)
        with running(self.model):
            result = self._lingua.compress_prompt([text], rate=rate, iterative_size=segment)
        # Some of the dropped tokens were parts of characters.
        return result["compressed_prompt"].replace("\ufffd", "").strip()

    def _forward(self, ids: Tensor, past_key_values: Any, **options: Any) -> Any:
        """Runs the model for LLMLingua, which expects a cache to be a list of (keys, values)."""
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, layer)
        logits = self.model(ids, **{CACHE_ARGUMENT: cache}, **options).logits
        layers: list[Any] = cache.layers
        return SimpleNamespace(logits=logits, past_key_values=[(x.keys, x.values) for x in layers])
