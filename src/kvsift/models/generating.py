"""Calling a model's own `generate`, whatever generation settings it was saved with."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from kvsift.models.patches import Patches
from kvsift.models.running import input_device, running


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [*configured] if isinstance(configured, list | tuple) else [configured]
    return [stop for stop in [*stops, tokenizer.eos_token_id] if stop is not None]


def search(model: Any, ids: Tensor, stops: list[int], **options: Any) -> Tensor:
    """[rows, tokens] -> [rows, new tokens]"""
    ends = GenerationConfig(eos_token_id=stops or None, pad_token_id=stops[0] if stops else 0)
    # `generate` fills whatever a call leaves unset from the model's own settings.
    with running(model), Patches([(model, "generation_config", ends)]):
        return model.generate(ids, **options)[:, ids.shape[1] :]


def continuation(model: Any, ids: list[int], stops: list[int], **options: Any) -> list[int]:
    """What the model adds to one prompt, from its own cache."""
    tokens = torch.tensor([ids], device=input_device(model))
    mask = torch.ones_like(tokens)
    return search(model, tokens, stops, attention_mask=mask, **options)[0].tolist()
