"""A chat template for each form of tool call that kvsift reads, and a tokenizer for each."""

from support.models import byte_tokenizer

_ARGUMENT = "{{ value if value is string else value | tojson }}"
_EACH = "{% for key, value in call.arguments.items() %}"
_GEMMA_VALUE = (
    "{% macro spell(x) %}"
    '{% if x is string %}<|"|>{{ x }}<|"|>'
    "{% elif x is mapping %}{{ '{' }}{% for key, value in x.items() %}"
    "{{ key }}:{{ spell(value) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif x is iterable %}[{% for item in x %}"
    "{{ spell(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)
CALLS = {
    "json": "<tool_call>\n{{ call | tojson }}\n</tool_call>",
    "xml": "<tool_call>\n<function={{ call.name }}>\n"
    + _EACH
    + "<parameter={{ key }}>\n"
    # Python's spelling of True, False and None.
    + "{{ value | tojson if value is iterable and value is not string else value }}"
    + "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "xml on one line": "<tool_call><function={{ call.name }}>"
    + _EACH
    + "<parameter={{ key }}>"
    + _ARGUMENT
    + "</parameter>{% endfor %}</function></tool_call>",
    "glm": "<tool_call>{{ call.name }}\n"
    + _EACH
    + "<arg_key>{{ key }}</arg_key>\n<arg_value>"
    + _ARGUMENT
    + "</arg_value>\n{% endfor %}</tool_call>",
    "gemma": "<|tool_call>call:{{ call.name }}{{ spell(call.arguments) }}<tool_call|>",
    "mistral": "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "harmony": "<|channel|>commentary to=functions.{{ call.name }}<|constrain|>json<|message|>"
    "{{ call.arguments | tojson }}<|call|>",
}
_SPECIAL = ['<|"|>', "<|tool_call>", "<tool_call|>", "[TOOL_CALLS]", "[ARGS]"]
_SPECIAL += ["<|channel|>", "<|constrain|>", "<|message|>", "<|call|>"]
_PLAIN = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<think>", "</think>"]


def template_with(call, comment=""):
    """Returns a template that renders each call so. Its prompt ends in 2, as a script's cue."""
    return (
        f"{{# {comment} #}}"
        + _GEMMA_VALUE * ("spell" in call)
        + "{% if tools %}<|start|>system\nTools: {{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in (m.tool_calls or []) | map(attribute='function') %}"
        + call
        + "{% endfor %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n2{% endif %}"
    )


def tokenizer_with(template):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(_SPECIAL, special_tokens=True)
    tokenizer.add_tokens(_PLAIN)
    return tokenizer


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def written_by_template(tokenizer, calls):
    """Returns the text in which the tokenizer's template renders these (name, arguments)."""
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    text = tokenizer.apply_chat_template([message], tokenize=False)
    return text.removeprefix("<|start|>assistant\n").removesuffix("<|end|>\n")
