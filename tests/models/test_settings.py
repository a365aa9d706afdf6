"""Which settings of a configuration tell one model from another."""

import pytest

from kvsift.identity.settings import changed_setting, settings_of
from support.models import FAMILIES, UNUSUAL, config_of, multimodal

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("mistral", "sliding_window", 16),
        ("gemma2", "attn_logit_softcapping", 5.0),
        ("gemma2", "layer_types", ["full_attention"] * 3),
        ("gemma3_text", "query_pre_attn_scalar", 9),
        ("mixtral", "num_experts_per_tok", 1),
        ("gpt2", "scale_attn_by_inverse_layer_idx", False),
        ("granitemoehybrid", "residual_multiplier", 0.5),
        ("llama4_text", "attention_chunk_size", 16),
        ("deepseek_v3", "rope_interleave", False),
    ],
)
def test_each_architectures_own_settings_are_named(family, name, value):
    change = changed_setting(settings_of(config_of(family)), config_of(family, **{name: value}))
    assert change.startswith(f"{name} ")
    assert change.endswith(f", not {value}")


def test_the_context_counts_only_where_the_rotation_depends_on_it():
    longer = {"max_position_embeddings": 2048}
    assert changed_setting(settings_of(config_of("llama")), config_of("llama", **longer)) is None
    saved = settings_of(config_of("llama", **DYNAMIC))
    change = changed_setting(saved, config_of("llama", **DYNAMIC, **longer))
    assert change == "max_position_embeddings 1024, not 2048"


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
def test_a_configuration_is_the_same_after_being_saved(family, tmp_path):
    (config := config_of(family)).save_pretrained(tmp_path)
    assert changed_setting(settings_of(config), type(config).from_pretrained(tmp_path)) is None


def test_a_multimodal_model_is_told_by_its_text_model():
    config = multimodal("mistral3").config
    saved = settings_of(config)
    config.vision_config.hidden_act = "relu"
    assert changed_setting(saved, config) is None
    config.text_config.hidden_act = "relu"
    assert changed_setting(saved, config) == "hidden_act silu, not relu"


def test_a_setting_that_a_later_transformers_adds_must_be_at_its_default():
    saved = settings_of(config_of("qwen3")) | {"since_dropped": 1}
    del saved["attention_bias"], saved["layer_types"]  # The second's default is worked out.
    assert changed_setting(saved, config_of("qwen3")) is None
    biased = config_of("qwen3", attention_bias=True)
    assert changed_setting(saved, biased) == "attention_bias False, not True"
