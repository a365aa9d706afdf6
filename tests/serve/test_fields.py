"""Every field that a client can send is honoured, ignored where that is harmless, or refused."""

import asyncio
import collections
import json
import os
import re
import threading
import types
from typing import Literal, Required, Union, get_args, get_origin, get_type_hints

import pytest
from anthropic.types import message_count_tokens_params as counts
from anthropic.types import message_create_params as messages
from anthropic.types.beta import message_create_params as beta_messages
from fastapi import Request
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses
from pydantic import BaseModel, ValidationError
from typing_extensions import is_typeddict

from kvsift.protocol.anthropic import MessagesRequest
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from kvsift.protocol.responses import ResponsesRequest
from kvsift.protocol.translated import TranslatedRequest
from kvsift.serve.app import Service
from support import service

SCALARS = {str: ["a"], int: [2], float: [0.5], bool: [True, False], type(None): []}
USER = {"role": "user", "content": "Hi"}
LEAST = {
    ChatRequest: {"messages": [USER]},
    CompletionRequest: {"prompt": "Hi"},
    TokenizeRequest: {"prompt": "Hi"},
    DetokenizeRequest: {"tokens": [1]},
    ResponsesRequest: {"input": "Hi"},
    MessagesRequest: {"messages": [USER]},
}
# None of these would change what a model writes here.
HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
HARMLESS |= {"verbosity", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
HARMLESS |= {"request_id", "session_id", "stream_interval", "spaces_between_special_tokens"}
HARMLESS |= {"truncation_side", "mm_processor_kwargs"}
HARMLESS |= {"access_programs", "background_options", "image", "max_tool_calls", "storage_routing"}
HARMLESS |= {"cache_control", "diagnostics", "inference_geo", "speed"}
HARMLESS |= {"billing_policy", "fallback_credit_token", "server_timeout_minutes"}
# Without these a prompt that is too long is refused, and any other is answered as it stands.
HARMLESS |= {"truncation", "context_management"}
HARMLESS_WITHIN = re.compile(
    r"prompt_cache_breakpoint|include_obfuscation|json_schema\.(name|description|strict)"
    # Labels on the history, which no chat template has a place for.
    r"|\.(cache_control|citations|annotations|logprobs|caller)\b"
    r"|^input\..*\b(id|status|phase|async|encrypted_content)$|thinking\.(signature|data)"
    # Hints on how to show tools, and on how much reasoning to write or show.
    r"|^tools\..*(async|defer_loading|eager_input_streaming|output_schema)"
    r"|^reasoning\.(context|summary|generate_summary)|budget_tokens|task_budget"
    r"|system\.output_config\.effort|block_binding"
    r"|^text\.verbosity|^include$"
)
VLLM = {
    "top_k": 5,
    "min_p": 0.5,
    "repetition_penalty": 1.5,
    "length_penalty": 2,
    "use_beam_search": True,
    "stop_token_ids": [5],
    "include_stop_str_in_output": True,
    "ignore_eos": True,
    "min_tokens": 2,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "truncate_prompt_tokens": 9,
    "truncation_side": "left",
    "prompt_logprobs": 0,
    "logprob_token_ids": [5],
    "allowed_token_ids": [5],
    "bad_words": ["no"],
    "structured_outputs": {"regex": "a+"},
    "thinking_token_budget": 0,
    "repetition_detection": {"max_pattern_size": 4},
    "priority": 1,
    "request_id": "a",
    "session_id": "a",
    "stream_interval": 4,
    "return_tokens_as_token_ids": True,
    "return_token_ids": True,
    "cache_salt": "a",
    "kv_transfer_params": {"a": 1},
    "vllm_xargs": {"a": 1},
}
VLLM_CHAT = VLLM | {
    "echo": True,
    "include_reasoning": False,
    "add_generation_prompt": False,
    "add_special_tokens": True,
    "documents": [{"text": "a"}],
    "chat_template": "a",
    "chat_template_kwargs": {"a": 1},
    "mm_processor_kwargs": {"a": 1},
    "return_prompt_text": True,
}
VLLM_COMPLETION = VLLM | {
    "add_special_tokens": False,
    "prompt_embeds": "a",
    "response_format": {"type": "json_object"},
}


def samples(hint):
    """Returns values of a type that between them use every field, each with the names it adds."""
    origin, arguments = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        hints = get_type_hints(hint, include_extras=True)
        required = [name for name in hints if get_origin(hints[name]) is Required]
        least = {name: samples(hints[name])[0][1] for name in required}
        kind = tuple(least[name] for name in ("role", "type") if name in least)
        return [
            ((*kind, name, *path), least | {name: value})
            for name in required + [name for name in hints if name not in required]
            for path, value in samples(hints[name])
        ]
    if origin in (Required, Union, types.UnionType):
        return [sample for choice in arguments for sample in samples(choice)]
    if origin is Literal:
        return [((), value) for value in arguments[:6]]
    if origin is dict:
        return [((), {"7": 2})]
    if hint is object:
        return [((), "a")]
    if origin is not None:  # The rest are kinds of list.
        return [(path, [value]) for path, value in samples(arguments[0])]
    if issubclass(hint, bytes | os.PathLike | BaseModel):
        return []  # The SDK sends these as texts or dictionaries, which have samples of their own.
    return [((), value) for value in SCALARS[hint]]


def outcome(kind, body):
    """Returns the refusal, or else all that the server takes from the request."""
    try:
        request = kind.parse(json.dumps(body))
        if isinstance(request, TranslatedRequest):
            request = request.as_chat()
    except ApiError as error:
        return error
    return repr(request)


def without(value, name):
    if isinstance(value, list):
        return [without(item, name) for item in value]
    if isinstance(value, dict):
        return {key: without(item, name) for key, item in value.items() if key != name}
    return value


def fields_of(params):
    """Returns every sample of a request's type, as a body, grouped by the field that it tries."""
    found = collections.defaultdict(list)
    for name, hint in get_type_hints(params).items():
        if name in ("user_profile_id", "workspace_id", "betas"):
            continue  # Anthropic's SDK sends these as headers.
        for path, value in samples(hint):
            if name == "tool_choice" and "allowed_tools" in path:
                # The SDK types these only as dictionaries.
                tool = {"type": "function", "name": "a", "function": {"name": "a"}}
                allowed = value.get("allowed_tools", value)
                allowed["tools"] = [tool]
            if (
                name == "messages"
            ):  # Some fields matter only on a text that another message follows.
                value = [{"content": "a"} | value[0], USER]
            found[name, *path].append({name: value})
    return found


def grouped(fields):
    return {(name,): [{name: value}] for name, value in fields.items()}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (ChatRequest, fields_of(chats.CompletionCreateParamsStreaming)),
        (CompletionRequest, fields_of(completions.CompletionCreateParamsStreaming)),
        (ResponsesRequest, fields_of(responses.ResponseCreateParamsStreaming)),
        (MessagesRequest, fields_of(messages.MessageCreateParamsStreaming)),
        (MessagesRequest, fields_of(beta_messages.MessageCreateParamsStreaming)),
        (MessagesRequest, fields_of(counts.MessageCountTokensParams)),
        (ChatRequest, grouped(VLLM_CHAT)),
        (CompletionRequest, grouped(VLLM_COMPLETION)),
    ],
    ids=[
        "openai chat",
        "openai completion",
        "responses",
        "messages",
        "beta messages",
        "count_tokens",
        "vllm chat",
        "vllm completion",
    ],
)
def test_every_field_is_read_harmless_or_refused_by_name(kind, fields):
    assert len(fields) > 15
    unaccounted = []
    for path, changes in fields.items():
        bodies = [LEAST[kind] | change for change in changes]
        outcomes = [outcome(kind, body) for body in bodies]
        refusals = [outcome for outcome in outcomes if isinstance(outcome, ApiError)]
        for refusal in refusals:
            assert path[0] not in HARMLESS
            assert refusal.body["error"]["code"] == "unsupported_parameter", (path, refusal)
            assert any(name in str(refusal) for name in path), (path, refusal)
        is_read = outcomes != [outcome(kind, without(body, path[-1])) for body in bodies]
        is_harmless = path[0] in HARMLESS or HARMLESS_WITHIN.search(".".join(path))
        # A type only says which other fields an object has.
        if not (refusals or is_read or is_harmless or path[-1] == "type"):
            unaccounted.append(path)
    assert not unaccounted, "\n".join(map(".".join, unaccounted))


def test_a_refusal_reaches_the_template_as_what_the_assistant_said():
    refusals = [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
    messages = [USER, *({"role": "assistant"} | refusal for refusal in refusals)]
    request = ChatRequest.parse(json.dumps({"messages": messages}))
    assert [message["content"] for message in request.for_template()] == ["Hi", "No.", "No."]


def collections_in(schema, path=()):
    """Yields each list and each typed map in a model's validation schema, with where it is."""
    if isinstance(schema, dict):
        is_typed_map = schema.get("values_schema", {}).get("type", "any") != "any"
        if schema.get("type") == "list" or is_typed_map:
            yield path, schema
        for key, child in schema.items():
            yield from collections_in(child, (*path, key))
    elif isinstance(schema, list | tuple):
        for child in schema:
            yield from collections_in(child, path)


@pytest.mark.parametrize("kind", LEAST)
def test_every_list_and_map_stops_at_its_first_error(kind):
    found = list(collections_in(kind.__pydantic_core_schema__))
    assert found
    assert [path for path, schema in found if not schema.get("fail_fast")] == []


WRONG = [0.5] * 1000


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (ChatRequest, {"messages": WRONG}),
        (ChatRequest, {"messages": [USER | {"content": WRONG, "tool_calls": WRONG}]}),
        (ChatRequest, {"keep": WRONG}),
        (ChatRequest, {"logit_bias": {f"x{n}": 1 for n in range(1000)}}),
        (ChatRequest, {f"x{n}": 1 for n in range(1000)}),
        (CompletionRequest, {"prompt": [1, *WRONG]}),
        (TokenizeRequest, {"messages": WRONG}),
        (DetokenizeRequest, {"tokens": WRONG}),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_a_thousand_wrong_items_are_not_each_described(kind, change):
    with pytest.raises((ApiError, ValidationError)) as refusal:
        kind.model_validate_json(json.dumps(LEAST[kind] | change))
    assert refusal.type is ApiError or refusal.value.error_count() <= 2


def test_health_answers_while_a_body_is_being_parsed(model, tokenizer, monkeypatch):
    parts, began, may_end = service.Service(model, tokenizer), threading.Event(), threading.Event()
    served = Service("tiny", parts.model, parts.engine, parts.defaults, parts.limits, parts.store)

    def slow_parse(body):
        began.set()
        raise ApiError(400 if may_end.wait(10) else 500, "It was parsed.")

    async def receive():
        return {"type": "http.request", "body": b"{}"}

    async def statuses():
        posted = asyncio.create_task(served.chat(Request({"type": "http", "headers": []}, receive)))
        await asyncio.to_thread(began.wait, 10)
        health = await served.health()
        may_end.set()
        (refusal,) = await asyncio.gather(posted, return_exceptions=True)
        return health.status_code, refusal.status

    monkeypatch.setattr(ChatRequest, "parse", slow_parse)
    served.scheduler.open()
    try:
        assert asyncio.run(statuses()) == (200, 400)
    finally:
        served.scheduler.close()
