"""Finding the transformers model behind a wrapper."""

from typing import Any

from transformers import PreTrainedModel

from kvsift.errors import KvsiftError


def unwrap(model: Any) -> Any:
    """The transformers model behind a PEFT or torch.compile wrapper."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise KvsiftError(
                f"{model.active_peft_config.peft_type.value} adapters add virtual tokens, which "
                "kvsift does not support. LoRA and other weight adapters work."
            )
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise KvsiftError(
            f"kvsift needs a transformers model that can generate, not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    return model
