"""Tools, schemas and reasoning: the real clients against the real process."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from support.scripted import ANSWER, THOUGHT, scripted
from support.service import Service
from support.serving import KEY, serving_scripted

PORT = {"type": "object", "properties": {"port": {"enum": ["Dover", "Hull"]}}, "required": ["port"]}
PORT |= {"additionalProperties": False}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PORT}}
WIND = {"type": "function", "function": {"name": "wind"}}
QUESTION = [{"role": "user", "content": "When is high tide? " * 20}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


class Harbour(BaseModel):
    name: Literal["Dover", "Hull"]


class Report(BaseModel):
    harbour: Harbour
    is_high: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from serving_scripted(tmp_path_factory.mktemp("agents"))


@pytest.fixture(params=["whole", "streamed"])
def chat(request, server):
    def ask(messages=QUESTION, **options):
        completions = server.client.chat.completions
        options |= {"model": "model", "messages": messages, "temperature": 0}
        if request.param == "whole":
            return completions.create(**options).choices[0]
        with completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    return ask


def called(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_the_tool_loop(chat):
    first = chat(tools=[TIDE])
    assert (called(first), first.finish_reason) == ([("tide", {"port": "Dover"})], "tool_calls")
    assert not first.message.content
    result = {"role": "tool", "tool_call_id": first.message.tool_calls[0].id, "content": "06:00"}
    last = chat([*QUESTION, first.message, result], tools=[TIDE])
    assert (last.message.content, last.finish_reason, called(last)) == (ANSWER, "stop", [])


def test_tool_choice(chat):
    assert chat(tools=[TIDE], tool_choice="none").message.content == ANSWER
    assert chat(tool_choice="auto").message.content == ANSWER
    assert called(chat(tools=[TIDE, WIND], tool_choice=WIND)) == [("wind", {})]
    required = chat(tools=[TIDE], tool_choice="required", extra_body=THINKING)
    assert called(required) in ([("tide", {"port": port})] for port in ("Dover", "Hull"))
    assert (required.message.reasoning, required.finish_reason) == (THOUGHT, "tool_calls")


@pytest.mark.parametrize("switch", [THINKING, {"reasoning_effort": "low"}], ids=str)
def test_reasoning_comes_apart_and_a_stop_is_only_for_the_answer(chat, switch):
    message = chat(extra_body=switch, stop=["hour", " six"]).message
    assert (message.reasoning_content, message.content) == (THOUGHT, "At")


def test_reasoning_can_be_left_out(chat):
    message = chat(extra_body=THINKING | {"include_reasoning": False}).message
    assert (message.content, hasattr(message, "reasoning")) == (ANSWER, False)


def test_the_logprobs_of_each_choice_join_to_its_content(server):
    options = {"model": "model", "messages": QUESTION, "temperature": 0, "n": 2, "logprobs": True}
    with server.client.chat.completions.stream(**options, stop=" six") as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        choices = stream.get_final_completion().choices
    openings = [(c.index, c.delta.role, c.delta.content, c.logprobs.content) for c in chunks[:2]]
    assert openings[1] == (1, "assistant", "", [])
    assert openings[0][:3] == (0, "assistant", "")
    whole = server.client.chat.completions.create(**options, extra_body=THINKING).choices
    for choice, text in zip(choices + whole, ["At", "At", ANSWER, ANSWER], strict=True):
        assert [(t.token, bytes(t.bytes)) for t in choice.logprobs.content] == [
            (text, text.encode())
        ]
        assert choice.message.content == text


def test_a_completions_logprobs_hold_the_end_marker_only_after_an_echo(server):
    def tokens(**options):
        body = {"prompt": "3", "temperature": 0, "logprobs": 0} | options
        return server.post("/v1/completions", **body)["choices"][0]["logprobs"]["tokens"]

    assert tokens() == [ANSWER]
    assert tokens(echo=True) == ["3", ANSWER, "<|end|>"]


def test_a_schema_leaves_room_for_a_call(chat):
    format = {"type": "json_schema", "json_schema": {"name": "port", "schema": PORT}}
    assert called(chat(tools=[TIDE], response_format=format)) == [("tide", {"port": "Dover"})]
    assert json.loads(chat(response_format=format).message.content).keys() == {"port"}


@pytest.mark.parametrize("extra", [{}, THINKING], ids=["plain", "thinking"])
def test_parse_gives_the_model_that_was_asked_for(server, extra):
    reply = server.client.chat.completions.parse(
        model="model", messages=QUESTION, response_format=Report, extra_body=extra, n=3, seed=0
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Report] * 3


def test_json_mode(chat):
    choice = chat(response_format={"type": "json_object"})
    assert (type(json.loads(choice.message.content)), choice.finish_reason) == (dict, "stop")


def test_langchain(server):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, model="model", temperature=0)
    (call,) = model.bind_tools([TIDE]).invoke("When?").tool_calls
    assert (call["name"], call["args"]) == ("tide", {"port": "Dover"})
    for method in ("json_schema", "function_calling"):
        structured = model.with_structured_output(Harbour, method=method)
        assert isinstance(structured.invoke("Where?"), Harbour)


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (schema({"type": "tide"}), "response_format cannot be enforced.*tide"),
        (schema({"$ref": "#/nothing"}), "cannot be enforced"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"enum": list(range(50_000))}), "is over this server's 128"),
        ({"response_format": {"type": "json_schema"}}, "lacks its json_schema"),
        ({"tools": [TIDE], "tool_choice": WIND}, "not among the tools"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "x"}}}, "not an argument"),
        ({"extra_body": {"guided_json": {}}}, "does not take a field called guided_json"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_what_cannot_be_enforced_gets_a_400(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.chat.completions.create(model="model", messages=QUESTION, **options)


def test_the_history_reaches_the_template(server):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"at": 6}'}}
    messages = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "1", "content": "06:00"}]
    tokens = server.post("/tokenize", messages=messages)["tokens"]
    assert (
        '{"name": "tide", "arguments": {"at": 6}}</tool_call><|end|>\n<|start|>tool\n06:00'
        in server.post("/detokenize", tokens=tokens)["prompt"]
    )


def test_tool_definitions_stay_in_every_head_on_top_of_the_budget():
    model, tokenizer = scripted()
    service = Service(model, tokenizer)
    service.submit("", messages=QUESTION, tools=[TIDE], max_tokens=1, reuse="cut", policy="knorm")
    service.results()
    (job,), (entry,) = service.jobs, service.scheduler.prefix_cache._entries
    assert json.dumps([TIDE]) in tokenizer.decode(
        job.prompt_ids[job.prompt.tools.start : job.prompt.tools.stop]
    )
    assert job.usage.kept_tokens == 48 + len(job.prompt.tools) < len(job.prompt_ids)
    for layer in range(3):
        for head in entry.sequence.kv.gather(layer).dense().positions.tolist():
            assert set(head) >= set(job.prompt.tools)
