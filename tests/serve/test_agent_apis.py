"""The Responses and Messages APIs: the real SDKs, checking their own types, on the real process."""

import asyncio
import json
import urllib.error
import urllib.request
import uuid
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from support.agent_loop import ARGUMENTS, PORT, QUESTION, SYSTEM, TIDE, in_each_api
from support.scripted import ANSWER, THOUGHT
from support.serving import KEY, serving_scripted

USER = {"role": "user", "content": QUESTION}
FUNCTION = {"type": "function", "parameters": PORT} | TIDE
TOOL = TIDE | {"input_schema": PORT}
THINKING = {"type": "enabled", "budget_tokens": 1024}


class Harbour(BaseModel):
    name: Literal["Dover", "Hull"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    yield from serving_scripted(tmp_path_factory.mktemp("agent-apis"))


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    def ask(input=QUESTION, **options):
        options |= {"model": "model", "input": input, "temperature": 0}
        if request.param == "whole":
            return server.openai.responses.create(**options)
        events = list(server.openai.responses.create(**options, stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert (events[0].type, events[-1].type) == (
            "response.created",
            f"response.{response.status}",
        )
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            deltas = (e for e in events if e.type.endswith(".delta") and e.item_id == item.id)
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in deltas) == whole
        return response

    return ask


@pytest.fixture(params=["whole", "streamed"])
def message(request, server):
    def ask(messages=(USER,), extra_body=None, **options):
        options = {"model": "model", "messages": messages, "max_tokens": 32_000} | options
        options["extra_body"] = {"temperature": 0} | (extra_body or {})
        if request.param == "whole":
            return server.anthropic.messages.create(**options)
        with server.anthropic.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def test_the_tool_loop_in_responses(respond):
    first = respond(tools=[FUNCTION], instructions=SYSTEM)
    (call,) = first.output
    assert (call.name, json.loads(call.arguments), first.status) == ("tide", ARGUMENTS, "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "06:00"}
    last = respond([USER, call, result], tools=[FUNCTION], instructions=SYSTEM)
    assert (last.output_text, last.instructions, last.tools[0].name) == (ANSWER, SYSTEM, "tide")


def test_the_tool_loop_in_messages(message):
    first = message(tools=[TOOL], system=SYSTEM)
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("tide", ARGUMENTS, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "06:00"}
    history = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    last = message([USER, *history], tools=[TOOL], system=SYSTEM)
    assert ([block.text for block in last.content], last.stop_reason) == ([ANSWER], "end_turn")


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
def test_the_agents_sdk_runs_its_tool(server, is_streamed):
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def tide(port: str) -> str:
        """Gives the time of high tide."""
        asked.append(port)
        return "06:00"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            model, greedy = agents.OpenAIResponsesModel("model", client), agents.ModelSettings(0)
            agent = agents.Agent("Pilot", tools=[tide], model=model, model_settings=greedy)
            if not is_streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert (asyncio.run(run()).final_output, asked) == (ANSWER, ["Dover"])


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
def test_anthropics_tool_runner_runs_its_tool(server, is_streamed):
    asked = []

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """Gives the time of high tide."""
        asked.append(port)
        return "06:00"

    options = {"model": "model", "messages": [USER], "max_tokens": 99, "stream": is_streamed}
    runner = server.anthropic.beta.messages.tool_runner(
        tools=[tide], extra_body={"temperature": 0}, **options
    )
    assert (runner.until_done().content[0].text, asked) == (ANSWER, ["Dover"])


def test_reasoning_in_responses(respond):
    response = respond(reasoning={"effort": "low"}, include=["reasoning.encrypted_content"])
    thought, _ = response.output
    assert (thought.content[0].text, response.output_text) == (THOUGHT, ANSWER)
    usage = response.usage
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (5, 3)
    assert respond([USER, *response.output, USER]).output_text == ANSWER


def test_reasoning_in_messages(message):
    reply = message(thinking=THINKING)
    thought, answer = reply.content
    assert (thought.thinking, bool(thought.signature), answer.text) == (THOUGHT, True, ANSWER)
    assert (reply.usage.output_tokens, reply.usage.output_tokens_details.thinking_tokens) == (5, 3)
    for thinking in ({"type": "disabled"}, THINKING | {"display": "omitted"}):
        assert [block.text for block in message(thinking=thinking).content] == [ANSWER]


def test_cached_tokens_are_counted_in_each_apis_own_way(server, respond, message):
    salt, bodies = {"cache_salt": uuid.uuid4().hex}, in_each_api(["06:00"])
    first, second = (respond(**bodies["responses"], extra_body=salt).usage for _ in range(2))
    assert first.input_tokens_details.cached_tokens == 0
    cached = second.input_tokens_details.cached_tokens
    assert second.input_tokens - 256 - 32 < cached < second.input_tokens
    usage = message(**bodies["anthropic"], extra_body=salt).usage
    assert (usage.cache_read_input_tokens, usage.input_tokens) == (
        cached,
        first.input_tokens - cached,
    )
    counts = (
        server.openai.responses.input_tokens.count(model="model", **bodies["responses"]),
        server.anthropic.messages.count_tokens(model="model", **bodies["anthropic"]),
    )
    assert [count.input_tokens for count in counts] == [first.input_tokens] * 2


def test_a_prompt_can_be_cached_with_no_answer(respond, message):
    warmed = respond(prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    salt = {"cache_salt": uuid.uuid4().hex}
    assert message(max_tokens=0, extra_body=salt).content == []
    assert message(extra_body=salt).usage.cache_read_input_tokens == 256


def test_why_an_answer_ended(respond, message):
    short = respond(max_output_tokens=2, reasoning={"effort": "low"})
    assert (short.status, short.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert short.output[-1].status == "incomplete"
    assert message(max_tokens=1).stop_reason == "max_tokens"
    stopped = message(stop_sequences=["x.", " six"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " six")
    assert stopped.content[0].text == "At"


def test_a_full_context_is_named(server, message):
    def of_length(tokens):
        counted = server.anthropic.messages.count_tokens(model="model", messages=[USER])
        return [USER | {"content": QUESTION + "x" * (tokens - counted.input_tokens)}]

    assert message(of_length(4096)).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        message(of_length(4097))


def test_tool_choice_and_schemas(server, respond, message):
    wind = {"name": "wind", "input_schema": {"type": "object", "properties": {}}}
    named = message(tools=[TOOL, wind], tool_choice={"type": "tool", "name": "wind"})
    assert [(block.name, block.input) for block in named.content] == [("wind", {})]
    assert message(tools=[TOOL], tool_choice={"type": "none"}).content[0].text == ANSWER
    assert message(tools=[wind], tool_choice={"type": "any"}).stop_reason == "tool_use"
    wind = {"type": "function", "name": "wind"}
    for choice in wind, {"type": "allowed_tools", "mode": "required", "tools": [wind]}:
        assert respond(tools=[FUNCTION, wind], tool_choice=choice).output[0].name == "wind"
    parsed = (
        server.openai.responses.parse(model="model", input="?", text_format=Harbour).output_parsed,
        server.anthropic.messages.parse(
            model="model", messages=[USER], max_tokens=99, output_format=Harbour
        ).parsed_output,
    )
    assert list(map(type, parsed)) == [Harbour] * 2


def test_logprobs_and_a_check_come_with_a_response(respond):
    options = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = respond(**options, extra_body={"check": "report"})
    (entry,) = response.output[0].content[0].logprobs
    assert (entry.token, len(entry.top_logprobs), response.check["same"]) == (ANSWER, 2, True)


def test_the_sdks_own_stream_helper_gathers_a_response(server):
    options = {"model": "model", "input": QUESTION, "reasoning": {"effort": "low"}}
    with server.client.responses.stream(**options, temperature=0) as stream:
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert texts[-1] == stream.get_final_response().output_text == ANSWER


def test_each_api_takes_the_key_and_words_errors_in_its_own_way(server):
    ask = {"model": "model", "messages": [USER], "max_tokens": 1}
    with_token = anthropic.Anthropic(base_url=server.url, auth_token=KEY)
    assert with_token.messages.create(**ask).type == "message"
    assert [model.type for model in server.anthropic.models.list()] == ["model"]
    for client, options, status, kind in [
        (server.anthropic.with_options(api_key="wrong"), {}, 401, "authentication_error"),
        (server.anthropic, {"model": "other"}, 404, "not_found_error"),
        (server.anthropic, {"container": "a"}, 400, "invalid_request_error"),
        (server.anthropic, {"system": "x" * 2**21}, 413, "invalid_request_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as refusal:
            client.messages.create(**ask | options)
        body = anthropic.types.ErrorResponse.model_validate(refusal.value.body)
        assert (refusal.value.status_code, body.error.type) == (status, kind)
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.openai.with_options(api_key="wrong").responses.create(model="model", input="?")
    assert refusal.value.code == "invalid_api_key"
    for path in ("messages", "messages/count_tokens", "responses"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{server.url}/v1/{path}", b"{}")


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [{"id": "msg_1"}]}, "item_reference"),
    ],
)
def test_state_is_refused_by_name(server, options, name):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported.*keeps no") as error:
        server.openai.responses.create(**{"model": "model", "input": "?"} | options)
    assert error.value.code == "unsupported_parameter"
