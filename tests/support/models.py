"""Tiny random models. Exactness needs no training."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from kvsift.models.attention_hook import CACHE_ARGUMENT

VOCABULARY = 260
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    # Large, so that attention is sharp and a wrong mask shows in the logits.
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 8, **MIXED},
    "qwen3": {},
    "phi3": {},
    "gemma2": {
        "sliding_window": 8,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 4,
        **MIXED,
    },
    "gemma3_text": {"sliding_window": 30, "query_pre_attn_scalar": 4, **MIXED},
    "olmo2": {},
    "mixtral": EXPERTS,
    "gpt_oss": {
        "sliding_window": 30,
        "rope_parameters": {"rope_type": "default"},
        **MIXED,
        **EXPERTS,
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": 8},
}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2 + ["linear_attention"],
    "num_hidden_layers": 5,
}
DELTA_NET = HYBRID | {
    "initializer_range": 0.1,  # Its two forms of recurrence round differently.
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Their layers do more than attend to keys of their own.
UNUSUAL = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET
    | {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "granitemoehybrid": HYBRID
    | EXPERTS
    | {
        "mamba_n_heads": 8,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
        "shared_intermediate_size": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 260,
        "final_logit_softcapping": 2.0,
    },
    "llama4_text": EXPERTS
    | {
        "attention_chunk_size": 52,
        "no_rope_layer_interval": 2,
        "floor_scale": 20,
        "intermediate_size_mlp": 96,
    },
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "first_k_dense_replace": 3,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
}
# Models that kvsift cannot evict from.
SEAMLESS = {"bloom": {}, "mamba": {"state_size": 4}}
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def config_of(family, **changes):
    own = (FAMILIES | UNUSUAL | SEAMLESS).get(family, {})
    return AutoConfig.for_model(family, **(COMMON | own | changes))


def tiny(family, **changes):
    torch.manual_seed(0)
    config = config_of(family, **changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(1, 2)
    return model.requires_grad_(False)


def multimodal(family):
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16}
    text = dict(COMMON)
    if family == "mistral3":
        text["model_type"] = "ministral3"
        vision |= {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        vision |= {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 64,
            "deepstack_visual_indexes": [],
        }
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def byte_tokenizer(template=CHATML):
    symbols = ["<|pad|>", "<|start|>", "<|end|>", "<|unused|>"]
    symbols += sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(symbols[:4])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", chat_template=template, padding_side="left"
    )


def sentencepiece_tokenizer():
    symbols = ["<|start|>", "<|end|>", "▁", "\n", *map(chr, range(33, 127))]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(symbols[:2])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHATML)


def tokens(count, seed=0):
    """[1, count]. Distinct as far as can be, since equal tokens tie in the first layer."""
    order = torch.randperm(VOCABULARY - 4, generator=torch.Generator().manual_seed(seed))
    return 4 + order.repeat(count // len(order) + 1)[None, :count]


def padded(rows, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence([row[0] for row in rows], True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def using(cache):
    return {CACHE_ARGUMENT: cache}


def generate(model, inputs, cache=None, new=6, **options):
    """Returns the sequences and the [rows, new, vocabulary] logits."""
    if isinstance(inputs, torch.Tensor):
        inputs = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs)}
    output = model.generate(
        **inputs,
        **({} if cache is None else using(cache)),
        max_new_tokens=new,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return output.sequences, torch.stack(output.logits, dim=1)


def assert_equal(actual, expected):
    """What "equal" means in float32."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
