"""A request in the Responses or Messages API is the chat request that says the same."""

import asyncio
import json

import pytest
from anthropic.types import ErrorResponse
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from kvsift.errors import KvsiftError
from kvsift.protocol.anthropic import MessagesRequest
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import ChatRequest
from kvsift.protocol.responses import ResponsesRequest
from kvsift.serve.anthropic_reply import AnthropicReply
from kvsift.serve.choice import ChoiceDelta
from kvsift.serve.logprobs import LogprobsFormatter
from kvsift.serve.responses_reply import ResponsesReply
from kvsift.text.call_forms import ToolCall
from kvsift.text.prompts import Prompts
from support.agent_loop import SYSTEM, in_each_api
from support.models import byte_tokenizer, tiny
from support.scripted import TEMPLATE
from support.service import Service

USER = {"role": "user", "content": "Hi"}


def as_chat(kind, **body):
    return kind.parse(json.dumps(body)).as_chat()


def said(request):
    return [(message["role"], message["content"]) for message in request.for_template()]


@pytest.mark.parametrize(
    ("api", "kind"), [("responses", ResponsesRequest), ("anthropic", MessagesRequest)]
)
def test_a_conversation_with_tools_is_the_same_in_each_api(api, kind):
    ours = {
        "budget": 0.5,
        "policy": "knorm",
        "keep": "tide",
        "check": "exact",
        "seed": 3,
        "top_k": 2,
    }
    bodies = in_each_api(["06:00", "18:20"])
    assert as_chat(kind, **bodies[api], **ours) == ChatRequest.parse(
        json.dumps(bodies["chat"] | ours)
    )


def test_parallel_calls_are_one_turn_and_their_results_stay_apart():
    calls = [{"type": "tool_use", "id": id, "name": "tide", "input": {}} for id in "ab"]
    results = [{"type": "tool_result", "tool_use_id": "a", "content": "06:00"}]
    results += [
        {"type": "tool_result", "tool_use_id": "b", "content": "No port.", "is_error": True}
    ]
    messages = [USER, USER, {"role": "assistant", "content": calls}]
    messages += [{"role": "user", "content": [*results, {"type": "text", "text": "Go on."}]}]
    request = as_chat(MessagesRequest, messages=messages)
    assert said(request) == [
        ("user", "Hi\n\nHi"),
        ("assistant", ""),
        ("tool", "06:00"),
        ("tool", "Error: No port."),
        ("user", "Go on."),
    ]
    assert [call.id for call in request.messages[1].tool_calls] == ["a", "b"]


def test_instructions_and_a_developers_message_are_one_system_message():
    items = [{"role": "developer", "content": "Two."}, USER]
    request = as_chat(ResponsesRequest, instructions="One.", input=items)
    assert said(request) == [("system", "One.\n\nTwo."), ("user", "Hi")]


def test_a_last_message_of_the_assistants_is_continued_only_in_anthropics_api():
    messages = [USER, {"role": "assistant", "content": "At"}]
    assert as_chat(MessagesRequest, messages=messages).continue_final_message
    assert not as_chat(ResponsesRequest, input=messages).continue_final_message


def test_a_system_message_can_last_for_one_turn():
    note = {"role": "system", "content": "Be brief.", "clear_at": "next_user_message"}
    request = as_chat(MessagesRequest, messages=[USER, note, USER, note])
    assert said(request) == [("user", "Hi\n\nHi"), ("system", "Be brief.")]


def test_an_effort_alone_does_not_switch_thinking_on():
    request = as_chat(MessagesRequest, messages=[USER], output_config={"effort": "low"})
    assert request.prompts(Prompts(byte_tokenizer(TEMPLATE))).arguments == {
        "reasoning_effort": "low"
    }


@pytest.mark.parametrize(
    "arguments", ['"\\ud83d"', "[" * 900 + "]" * 900], ids=["surrogate", "deep"]
)
def test_arguments_that_no_template_could_take_are_refused(arguments):
    call = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": arguments}
    with pytest.raises(KvsiftError, match="arguments are not JSON"):
        as_chat(ResponsesRequest, input=[USER, call]).for_template()


def test_a_line_that_changes_in_every_request_does_not_reach_the_model():
    line = "x-anthropic-billing-header: cch=1a2b3;"
    for system in ([{"type": "text", "text": t} for t in (line, SYSTEM)], f"{line}\n{SYSTEM}"):
        assert said(as_chat(MessagesRequest, system=system, messages=[USER]))[0][1] == SYSTEM


def test_a_later_system_message_stays_in_place_even_if_the_template_has_none():
    only_first = (
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
        "{{ m.role }}: {{ m.content }};{% endfor %}"
    )
    messages = [{"role": "system", "content": "A"}, USER, {"role": "system", "content": "B"}]
    assert Prompts(byte_tokenizer(only_first)).render(messages) == "system: A;user: Hi\n\nB;"
    assert "system\nB" in Prompts(byte_tokenizer()).render(messages)


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (ResponsesRequest, {}, "input: Field required"),
        (ResponsesRequest, {"input": [3]}, "input.0"),
        (ResponsesRequest, {"input": [{"type": ["message"]}]}, "An item of type"),
        (ResponsesRequest, {"input": [{"role": "user"}]}, "content: Field required"),
        (ResponsesRequest, {"input": "Hi", "tools": [{"name": "a b"}]}, "tools.0.name"),
        (ResponsesRequest, {"input": "Hi", "tool_choice": 3}, "tool_choice"),
        (ResponsesRequest, {"input": "Hi", "messages": [USER]}, "a field called messages"),
        (MessagesRequest, {"messages": [USER | {"content": []}]}, "messages"),
        (MessagesRequest, {"messages": [USER | {"content": [{"text": "a"}]}]}, "content.0"),
        (
            MessagesRequest,
            {"messages": [USER | {"content": [{"type": "thinking"}]}]},
            "of the user",
        ),
        (MessagesRequest, {"messages": [USER], "tools": [{"name": "a"}]}, "input_schema"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_fault_is_named_in_the_clients_own_fields(kind, body, cause):
    with pytest.raises(ApiError, match=cause) as refusal:
        as_chat(kind, **body)
    assert refusal.value.status == 400


def streamed(reply, *deltas):
    async def later():
        for delta in deltas[1:]:
            if isinstance(delta, ApiError):
                raise delta
            yield delta

    async def gather():
        return "".join([text async for text in reply.stream(deltas[0], later())])

    pairs = (event.split("\ndata: ") for event in asyncio.run(gather()).split("\n\n")[:-1])
    events = [(name, json.loads(data)) for name, data in pairs]
    assert all(name == f"event: {event['type']}" for name, event in events)
    return [event for _, event in events]


@pytest.fixture
def replies(model, tokenizer):
    service = Service(model, tokenizer)
    service.answer(max_tokens=1)
    (choice,), request = (
        service.jobs,
        ResponsesRequest.parse(
            b'{"input": "Hi", "tools": [{"name": "a", "parameters": {"a": NaN}}]}'
        ),
    )
    return (
        ResponsesReply(request, "tiny", choice, LogprobsFormatter(tokenizer)),
        AnthropicReply("tiny", choice, service.engine.context, shows_reasoning=True),
    )


def test_blocks_come_in_the_order_that_the_model_wrote_them(replies):
    calls = [ToolCall("tide", "{}"), ToolCall("wind", "{}")]
    deltas = [ChoiceDelta(0, "One", "Hm."), ChoiceDelta(0), ChoiceDelta(0, " moment.", calls=calls)]
    deltas += [ChoiceDelta(0, "Done.", finish_reason="tool_calls")]
    responses, messages = (streamed(reply, *deltas) for reply in replies)
    assert responses[-1]["response"]["tools"][0]["parameters"] == {"a": None}
    output = responses[-1]["response"]["output"]
    kinds = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item["type"] for item in output] == kinds
    assert output[1]["content"][0]["text"] == "One moment."
    assert output[2]["call_id"] != output[3]["call_id"]
    edges = [(e["type"], e["index"]) for e in messages if e["type"].endswith(("k_start", "k_stop"))]
    assert edges == [(f"content_block_{edge}", n) for n in range(5) for edge in ("start", "stop")]


def test_an_error_in_a_stream_is_an_event_in_each_apis_shape(replies):
    failure = ApiError(503, "The server is shutting down.", "shutting_down")
    responses, messages = (streamed(reply, ChoiceDelta(0, "At"), failure) for reply in replies)
    error, failed = map(TypeAdapter(ResponseStreamEvent).validate_python, responses[-2:])
    assert (error.type, error.code, error.error["message"]) == (
        "error",
        "shutting_down",
        str(failure),
    )
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    assert ErrorResponse.model_validate(messages[-1]).error.type == "overloaded_error"


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_an_agents_loop_prefills_little_and_answers_as_a_fresh_server(family):
    model, tokenizer = tiny(family, max_position_embeddings=8192), byte_tokenizer(TEMPLATE)
    system, prefilled = "".join(f"Berth {n} is {n % 7} m deep. " for n in range(125)), 0
    service = Service(model, tokenizer)
    for step in range(11):
        body = in_each_api([f"{hour}:00" for hour in range(step)], system)["chat"]
        text, job = service.answer(**body, max_tokens=20).text, service.jobs[-1]
        prefilled += len(job.prompt_ids) - job.recalled_tokens
        assert job.usage.kept_tokens == 48 + len(job.prompt.tools)
        if step % 5 == 0:
            assert text == Service(model, tokenizer).answer(**body, max_tokens=20).text
    assert len(service.jobs[0].prompt_ids) > 3000
    assert prefilled <= 1.6 * len(job.prompt_ids)
