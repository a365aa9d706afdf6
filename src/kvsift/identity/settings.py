"""The settings in a model's configuration that change what it computes."""

import dataclasses
import json
import re
from typing import Any

from transformers import PreTrainedConfig

# Every setting that is not listed here counts, so that new architectures are covered.
_IRRELEVANT = re.compile(
    "|".join(
        [
            # These name things, or choose what a call returns.
            r"_name_or_path|model_type|.*_token_id|use_cache|num_logits_to_keep",
            r"output_attentions|output_router_logits",
            # These matter only in training.
            r".*(dropout|pdrop|layerdrop|jitter|initializer|init_std|loss_coef).*|pretraining_tp",
            # These configure modules that text generation does not run.
            r"(summary|classifier|mtp|num_mtp|num_nextn|vision|audio)_.*",
            # These choose between kernels.
            r"use_mamba_kernels|use_mambapy|use_associative_scan|mamba_chunk_size",
            # The rest of a fingerprint covers these. A head's size shows in the weights.
            r"rope_parameters|quantization_config|head_dim",
        ]
    )
)
_COMMON_FIELDS = {field.name for field in dataclasses.fields(PreTrainedConfig)}
# transformers reads these from any configuration, even one whose class does not declare them.
_UNDECLARED = (
    "sliding_window",
    "attention_chunk_size",
    "layer_types",
    "is_causal",
    "num_kv_shared_layers",
    "kv_sharing_modes",
    "per_layer_config",
    "router_bias",
)


def settings_of(config: Any) -> dict[str, Any]:
    """Returns the text model's settings, converted to JSON types."""
    return json.loads(json.dumps(_settings(config.get_text_config()), default=str))


def _settings(config: Any) -> dict[str, Any]:
    values = dict.fromkeys(_UNDECLARED) | config.to_dict()
    names = set(values) - _COMMON_FIELDS
    if type(config).__module__.startswith("transformers."):
        # Other tools leave notes in config.json, which the model never reads.
        declared = (field.name for field in dataclasses.fields(config))
        names &= {*declared, *config.attribute_map.values(), *_UNDECLARED}
    if not _scales_by_context(values.get("rope_parameters") or {}):
        names.discard("max_position_embeddings")
    if values["layer_types"]:
        names.discard("max_window_layers")  # It only gives `layer_types` its default.
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            values[name] = _settings(value)
    return {name: values[name] for name in sorted(names) if not _IRRELEVANT.fullmatch(name)}


def _scales_by_context(rotary: dict[str, Any]) -> bool:
    """Returns whether the rotary frequencies depend on the length of the model's context."""
    kind = rotary.get("rope_type")
    if kind == "dynamic" or (kind in ("yarn", "longrope") and rotary.get("factor") is None):
        return True
    return any(_scales_by_context(value) for value in rotary.values() if isinstance(value, dict))


def changed_setting(saved: dict[str, Any], config: Any) -> str | None:
    """Describes the first setting that differs between `saved` and `config`, if any.

    The two may come from different releases of transformers. A setting that this release has
    dropped is ignored, and one that it has added must be at its default.
    """
    current = settings_of(config)
    if change := _first_change(saved, current):
        return change
    if not (added := current.keys() - saved.keys()):
        return None
    # A default may depend on other settings, so the configuration's class computes it.
    text_config = config.get_text_config()
    shared = {name: value for name, value in text_config.to_dict().items() if name not in added}
    dropped = {name: saved[name] for name in saved.keys() - current.keys()}
    defaults = settings_of(type(text_config)(**shared | dropped))
    return _first_change({name: defaults.get(name) for name in added}, current)


def _first_change(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name, value in now.items():
        if name in before and before[name] != value:
            return f"{name} {before[name]}, not {value}"
    return None


def rotary_settings(config: Any) -> dict[str, Any]:
    def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            name: without_defaults(value) if isinstance(value, dict) else value
            for name, value in settings.items()
            if value is not None and name != "type"
            if (name, value) != ("partial_rotary_factor", 1)
        }

    return without_defaults(getattr(config.get_text_config(), "rope_parameters", None) or {})
