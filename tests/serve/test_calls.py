"""Calls, reasoning and log-probabilities, from a scripted model through the server's intake."""

import json

import pytest

from kvsift.errors import KvsiftError
from kvsift.protocol.errors import ApiError
from support.call_templates import CALLS, template_with, tool
from support.models import CHATML
from support.scripted import ANSWER, THOUGHT, scripted
from support.service import Service

COUNT = {"type": "object", "properties": {"count": {"enum": [1, 3]}}, "required": ["count"]}
READ = [tool("files.read", COUNT)]
STRICT = [tool("files.read", COUNT, strict=True)]
XML = ["<tool_call>\n<function=files.read>\n", "<parameter=count>\n3\n</parameter>\n"]
XML += ["</function>\n</tool_call>"]
CALL = ("files.read", '{"count": 3}')


def writing(script, template):
    """Returns a service whose model writes these tokens and ends its turn."""
    return Service(*scripted([["2", *script, "<|end|>"]], template), "full")


def test_a_call_that_max_tokens_cuts_short_is_no_call():
    service = writing(XML, template_with(CALLS["xml"]))
    whole = service.answer(tools=READ)
    assert (whole.calls, whole.text, whole.finish_reason) == ([CALL], "", "tool_calls")
    for max_tokens in (1, 2, 3):
        cut = service.answer(tools=READ, max_tokens=max_tokens)
        assert (cut.calls, cut.finish_reason) == ([], "length")
        assert cut.text == "".join(XML[:max_tokens]).strip()


def test_without_parallel_calls_nothing_of_a_second_one_is_sent():
    second = ["\n<tool_call>\n<function=files.read>", "\n</function>\n</tool_call>"]
    service = writing(XML + second, template_with(CALLS["xml"]))
    assert service.answer(tools=READ).calls == [CALL, ("files.read", "{}")]
    one = service.answer(tools=READ, parallel_tool_calls=False)
    assert (one.calls, one.text, one.finish_reason) == ([CALL], "", "tool_calls")


@pytest.mark.parametrize(
    ("form", "head", "tail"),
    [
        ("json", '<tool_call>{"name": "files.read", "arguments": {"', "}</tool_call>"),
        ("mistral", '[TOOL_CALLS]files.read[ARGS]{"', ""),
    ],
)
def test_a_strict_tools_json_is_steered_to_its_schema(form, head, tail):
    scripts = [["2", head, 'count": 7}' + tail, "<|end|>"], ["}", "<|end|>"]]
    service = Service(*scripted(scripts, template_with(CALLS[form])), "full")
    assert service.answer(tools=READ).calls == [("files.read", '{"count": 7}')]
    steered = service.answer(tools=STRICT)
    assert steered.calls in ([("files.read", f'{{"count": {n}}}')] for n in (1, 3))
    assert steered.finish_reason == "tool_calls"


def test_a_strict_tools_tagged_call_is_a_call_only_if_it_fits():
    inner = {"properties": {"x": {"type": "string"}, "y": {"type": "number", "maximum": 1}}}
    place = {"properties": {"at": {"$ref": "#/$defs/at"}}, "$defs": {"at": inner}}
    at = {"y": 1e-5, "x": "é\n<tool_call>"}
    script = [*XML[:2], f"<parameter=at>\n{json.dumps(at)}\n</parameter>\n", XML[2]]
    service = writing(script, template_with(CALLS["xml"]))

    def answer(counts):
        schema = place | {"properties": place["properties"] | {"count": {"enum": counts}}}
        return service.answer(tools=[tool("files.read", schema, strict=True)])

    (call,), misfit = answer([1, 3]).calls, answer([1, 2])
    assert json.loads(call.arguments) == {"count": 3, "at": at}
    assert (misfit.calls, misfit.text, misfit.finish_reason) == ([], "".join(script), "stop")
    with pytest.raises(ApiError, match=r"cannot be enforced.*uniqueItems"):
        service.answer(tools=[tool("f", {"uniqueItems": True}, strict=True)])


def test_a_model_with_channels_thinks_and_is_then_held_to_the_required_call():
    script = ["<|channel|>analysis<|message|>", THOUGHT, "<|end|><|start|>assistant"]
    script += ["<|channel|>commentary to=functions.files.read<|message|>", '{"count": 3}']
    service, tools = writing(script, template_with(CALLS["harmony"])), [*READ, tool("wind")]
    free, held = service.answer(tools=tools), service.answer(tools=tools, tool_choice=tool("wind"))
    assert (free.reasoning, free.calls) == (THOUGHT, [CALL])
    assert (held.reasoning, held.calls) == (THOUGHT, [("wind", "{}")])


def test_only_allowed_tools_are_shown_and_called():
    service, tools = writing(XML, template_with(CALLS["xml"])), [*READ, tool("wind")]

    def calls(mode, name):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return service.answer(tools=tools, tool_choice=choice).calls

    assert calls("auto", "files.read") == [CALL]
    assert calls("auto", "wind") == []
    assert "files.read" not in service.prompts.decode(service.jobs[-1].prompt_ids)
    assert calls("required", "wind") == [("wind", "{}")]
    with pytest.raises(KvsiftError, match="rain, which is not among the tools"):
        calls("auto", "rain")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("template", [CHATML, None])
def test_a_template_without_tools_gets_one_message_that_names_the_remedy(template, choice):
    with pytest.raises(KvsiftError, match="--chat-template FILE") as refusal:
        writing(XML, template).answer(tools=READ, tool_choice=choice)
    assert "tool_choice" not in str(refusal.value)


def test_a_template_given_in_place_of_the_models_brings_tools_and_reasoning():
    model, tokenizer = scripted([["2", "<think>", THOUGHT, "</think>", *XML, "<|end|>"]], CHATML)
    tokenizer.chat_template = template_with(CALLS["xml"], comment="<think>")
    answer = Service(model, tokenizer, "full").answer(tools=READ)
    assert (answer.reasoning, answer.calls) == (THOUGHT, [CALL])


def test_an_unknown_form_inside_familiar_tags_is_refused_unless_a_call_is_required():
    service = writing(
        XML, template_with("<tool_call>{{ call.name }}({{ call.arguments }})</tool_call>")
    )
    with pytest.raises(KvsiftError, match="cannot tell how"):
        service.answer(tools=READ)
    assert service.answer(tools=[tool("wind")], tool_choice="required").calls == [("wind", "{}")]


def test_a_thought_that_the_template_opens_for_this_conversation_is_reasoning():
    cue = "{{ '<think>' if messages[0].content == 'Think.' }}2"
    service = writing([THOUGHT, "</think>", ANSWER], CHATML + cue)
    messages = [{"role": "system", "content": "Think."}, {"role": "user", "content": "When?"}]
    answer = service.answer(messages=messages)
    assert (answer.reasoning, answer.text) == (THOUGHT, ANSWER)


@pytest.mark.parametrize(
    ("written", "reasoning", "text"),
    [("So 2", "", " be it</think> Yes."), ("<think>So 2", " be it", "Yes.")],
)
def test_a_final_message_is_continued(written, reasoning, text):
    service = writing([" be it", "</think>", " Yes."], "{# <think> #}" + CHATML)
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": written}]
    answer = service.answer(
        messages=messages, continue_final_message=True, add_generation_prompt=False
    )
    assert (answer.reasoning, answer.text) == (reasoning, text)
    prompt = service.prompts.tokenizer.decode(service.jobs[0].prompt_ids)
    assert prompt.endswith("<|start|>assistant\n" + written)
    with pytest.raises(ApiError, match="continue_final_message needs"):
        service.answer(continue_final_message=True)


@pytest.mark.parametrize(
    ("stop", "tokens"),
    [
        ([], ["At", " six", " sharp."]),
        (["ix sh"], ["At", " s"]),
        (["ix o"], ["At", " six", " sharp."]),
        ([" six"], ["At"]),
    ],
)
def test_logprobs_join_to_the_answer(stop, tokens):
    script = ["<think>", THOUGHT, "</think>", "\n\nAt", "<|unused|>", " six", " sharp.\n"]
    answer = writing(script, "{# <think> #}" + CHATML + "2").answer(logprobs=True, stop=stop)
    assert [scored.text for scored in answer.logprobs] == tokens
    assert "".join(tokens) == answer.text


@pytest.mark.parametrize(
    "mark", [{"cache_salt": "mine"}, {"keep": "spare key"}, {"focus": "blue pot"}], ids=str
)
def test_a_cut_cache_is_shared_only_under_the_same_salt_and_marks(model, tokenizer, mark):
    service = Service(model, tokenizer)
    first = [{"role": "user", "content": "The spare key is under the blue pot. " * 3}]
    letters = {"logit_bias": {str(token): 100 for token in tokenizer.encode("ab")}, "max_tokens": 3}
    letters["reuse"] = "cut"
    said = service.answer(messages=first, **letters, **mark).text
    later = [*first, {"role": "assistant", "content": said}, {"role": "user", "content": "Why?"}]
    for options in ({}, dict.fromkeys(mark, "under"), mark):
        service.answer(messages=later, **letters, **options)
    assert [job.reused_tokens > 0 for job in service.jobs] == [False, False, False, True]
