"""A model that follows a script: each token decides the next, and the template gives the cue."""

import torch

from support.models import byte_tokenizer, tiny

THOUGHT, ANSWER = "Look up the hour.", "At six."
CALL = '{"name": "tide", "arguments": {"port": "Dover"}}'
TEMPLATE = (
    "{# <think> #}"
    "{% if tools %}<|start|>system\nTools: {{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{{ greeting }}<|start|>assistant\n"
    "{% if enable_thinking %}1{% elif tools and messages[-1].role != 'tool' %}2"
    "{% else %}3{% endif %}"
)
_SCRIPTS = [
    ["1", "<think>", THOUGHT, "</think>", ANSWER, "<|end|>"],
    ["2", "<tool_call>", CALL, "</tool_call>", "<|end|>"],
    ["3", ANSWER],
]


def scripted(scripts=_SCRIPTS, template=TEMPLATE):
    """Returns the model and its tokenizer."""
    tokenizer = byte_tokenizer(template)
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([text for script in scripts for text in script[1:] if text not in known])
    tokenizer.eos_token = "<|end|>"
    model = tiny("llama", vocab_size=len(tokenizer), max_position_embeddings=4096)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    embeddings, head = model.get_input_embeddings().weight, model.lm_head.weight.zero_()
    for script in scripts:
        ids = torch.tensor(tokenizer.convert_tokens_to_ids(script))
        head.index_add_(0, ids[1:], 10 * embeddings[ids[:-1]])
    return model, tokenizer
