"""Calling a model's own `generate`, whatever generation settings it was saved with."""

from typing import Any

import torch

from kvsift.models.running import input_device, running


def stop_tokens(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    stops = [*configured] if isinstance(configured, list | tuple) else [configured]
    return [stop for stop in [*stops, tokenizer.eos_token_id] if stop is not None]


def plain_search(stops: list[int]) -> dict[str, Any]:
    return {
        "eos_token_id": stops or None,
        "pad_token_id": stops[0] if stops else 0,
        "do_sample": False,
        "repetition_penalty": 1.0,
        "num_return_sequences": 1,
        "return_dict_in_generate": False,
    }


def continuation(model: Any, ids: list[int], stops: list[int], **options: Any) -> list[int]:
    """What the model adds to one prompt, from its own cache."""
    tokens = torch.tensor([ids], device=input_device(model))
    with running(model):
        mask = torch.ones_like(tokens)
        output = model.generate(tokens, attention_mask=mask, **plain_search(stops), **options)
    return output[0, len(ids) :].tolist()
