"""Which of transformers' classes writes text for a configuration."""

from typing import Any

import torch
import transformers


def model_class_of(config: Any) -> Any:
    """None if it writes no text."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return next((own[type(config)] for own in (causal, multimodal) if type(config) in own), None)


def auto_class_of(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def without_weights(config: Any, dtype: torch.dtype, **options: Any) -> Any:
    with torch.device("meta"):
        return auto_class_of(config).from_config(config, dtype=dtype, **options)
