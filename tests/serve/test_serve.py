"""The real `openai` client against the real process."""

import http.client
import json
import re
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch

from kvsift import Reader
from support.models import assert_equal, tiny
from support.serving import KEY, serving, wait_until

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 5
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
PER_TOKEN, CAP = 384, 8200
ENDLESS = {"max_tokens": 8000}  # It reserves nearly all of the cap.


@pytest.fixture(scope="module")
def server(tmp_path_factory, long_model):
    limits = f"--max-cache={CAP * PER_TOKEN}B", "--max-queue=4", "--max-body=64KiB"
    limits += "--max-budget=600", "--max-new-tokens=8100", "--allow-origin=http://page.test"
    folder = tmp_path_factory.mktemp("server")
    (folder / "planted.py").write_text("open('imported', 'w').close()\nscore = len")
    with serving(folder, "--model", long_model, "--name=tiny", "--budget=48", *limits) as running:
        yield running
    assert "Traceback" not in running.log.read_text()
    assert not (folder / "imported").exists()


@pytest.fixture(scope="module")
def reader_of(tokenizer):
    model = tiny("llama", max_position_embeddings=8192)
    return lambda **options: Reader(model, tokenizer, **{"budget": 48} | options)


@pytest.fixture(scope="module")
def letters(tokenizer):
    """A bias under which the random model writes only these."""
    return {str(token): 100 for token in tokenizer.encode("abcdefgh")}


def user(text):
    return {"role": "user", "content": text}


def chat(server, text=TEXT, messages=None, **options):
    return server.client.chat.completions.create(
        messages=messages or [user(text)], **GREEDY | options
    )


def said(reply):
    return reply.choices[0].message.content


def posted(server, body, headers=None, **options):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
    headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
    connection.request("POST", "/v1/chat/completions", body, headers, **options)
    with connection.getresponse() as reply:
        return reply.status, json.load(reply)["error"]


def test_it_listens_on_localhost_and_lists_its_model(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").object == "model"


def test_only_health_needs_no_key(server):
    with urllib.request.urlopen(f"{server.url}/health") as reply:
        assert json.load(reply) == {"status": "ok"}
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{server.url}/metrics")
    with pytest.raises(openai.AuthenticationError) as refusal:
        server.client.with_options(api_key="wrong").models.list()
    assert refusal.value.code == "invalid_api_key"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": "graphkv:snapkv(window=4)", "budget": 0.25},
        {"policy": "full"},
        {"repeat": "auto"},
    ],
    ids=str,
)
def test_a_chat_equals_the_readers_whole_and_streamed(server, reader_of, options):
    expected = reader_of(**options).chat().ask(TEXT, max_new_tokens=12)
    reply = chat(server, extra_body=options)
    assert (said(reply), reply.choices[0].finish_reason) == (expected.text, "length")
    usage, details = reply.usage, reply.usage.prompt_tokens_details
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 12)
    assert (details.kept_tokens, details.cache_bytes) == (
        expected.kept_tokens,
        expected.cache_bytes,
    )
    assert details.repeated_tokens == expected.repeated_tokens
    *chunks, last = chat(
        server, extra_body=options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    details.cached_tokens = 256  # The first request stored that much.
    assert (last.choices, last.usage) == ([], usage)


def test_completions_take_several_prompts_and_stream(server, reader_of):
    prompts = [TEXT, "Once upon a time"]
    expected = [reader_of().complete(prompt, max_new_tokens=12).text for prompt in prompts]
    reply = server.client.completions.create(prompt=prompts, n=2, **GREEDY)
    assert [choice.text for choice in reply.choices] == [text for text in expected for _ in "12"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len("".join(prompts)), 48)
    chunks = server.client.completions.create(prompt=TEXT, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_a_seed_samples_as_the_reader_does_and_choices_differ(server, reader_of):
    settings = {"temperature": 1.5, "top_p": 0.9, "seed": 7}
    expected = reader_of().chat().ask(TEXT, max_new_tokens=12, top_k=50, **settings).text
    first, second = chat(server, n=2, extra_body={"top_k": 50}, **settings).choices
    assert first.message.content == expected != second.message.content


def test_no_part_of_a_stop_is_sent(server, letters):
    options = {"logit_bias": letters, "temperature": 2, "seed": 1, "max_tokens": 30}
    whole = said(chat(server, **options))
    assert set(whole) <= set("abcdefgh")
    stop = whole[15:19]
    reply = chat(server, stop=["never", stop], **options)
    assert (said(reply), reply.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")
    chunks = chat(server, stop=stop, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == said(reply)
    assert said(chat(server, stop=whole[-2:] + "!", **options)) == whole


def test_a_penalty_spreads_the_tokens(server, letters):
    plain, spread = (
        said(chat(server, logit_bias=letters, max_tokens=40, frequency_penalty=n)) for n in (0, 2)
    )
    assert max(map(spread.count, spread)) < max(map(plain.count, plain))


def test_concurrent_requests_share_steps_and_answer_as_alone(server, reader_of):
    texts, steps = [TEXT[n:] for n in range(1, 5)], server.metric("decode_steps_total")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda text: said(chat(server, text, max_tokens=150)), texts))
    assert replies == [reader_of().chat().ask(text, max_new_tokens=150).text for text in texts]
    assert server.metric("decode_steps_total") - steps < 4 * 149


def test_a_later_turn_recalls_the_earlier_one(server, reader_of):
    conversation = reader_of().chat()
    conversation.ask("First. " + TEXT, max_new_tokens=12)
    chat(server, "First. " + TEXT)
    second = chat(server, messages=[*conversation.messages, user("And then?")])
    assert said(second) == conversation.ask("And then?", max_new_tokens=12).text
    assert second.usage.prompt_tokens_details.cached_tokens == 256


def test_a_document_is_cut_apart_from_its_questions_only_if_asked(server, reader_of):
    text = "Second. " + TEXT.strip()
    document, reuse = reader_of().read(text), {"extra_body": {"reuse_documents": True}}
    parts = [{"type": "text", "text": part} for part in (text, "Which?\n\nOne or two?")]
    for content, question, options, cached in [
        (f"{text}\n\nHow?", None, {}, 0),
        (f"{text}\n\nWhere?", "Where?", reuse, 0),
        (f"{text}\n\nWhy?", "Why?", reuse, document.stats().seen_tokens[0]),
        (parts, parts[1]["text"], reuse, document.stats().seen_tokens[0]),
    ]:
        reply = chat(server, content, **options)
        assert reply.usage.prompt_tokens_details.cached_tokens == cached
        assert question is None or said(reply) == document.ask(question, max_new_tokens=12).text
    assert chat(server, f"{text}\n\nWho?").usage.prompt_tokens_details.cached_tokens == 256


def test_a_check_comes_with_the_choice_and_with_a_streams_last_chunk(server, reader_of):
    expected = reader_of().ask(TEXT, "Where?", max_new_tokens=12, check="report").check
    content, report = f"{TEXT.strip()}\n\nWhere?", {"extra_body": {"check": "report"}}
    before, check = (
        server.metric("differing_answers_total"),
        chat(server, content, **report).choices[0].check,
    )
    assert (check["same"], check["position"]) == (False, expected.position)
    assert check["full_token"] == expected.full_token
    assert server.metric("differing_answers_total") == before + 1
    *others, last = chat(server, content, stream=True, extra_body={"check": "exact"})
    assert last.choices[0].check["same"]
    assert not any(hasattr(chunk.choices[0], "check") for chunk in others)
    text = "".join(chunk.choices[0].delta.content for chunk in [*others, last])
    assert text == said(chat(server, content, extra_body={"policy": "full"}))


def test_the_cap_queues_then_refuses_and_a_disconnect_frees_it(server):
    with ThreadPoolExecutor() as pool:
        with chat(server, stream=True, **ENDLESS) as stream:
            next(stream)
            waiting = [pool.submit(chat, server, max_tokens=250) for _ in range(4)]
            wait_until(lambda: server.metric("queued_requests") == 4)
            with pytest.raises(openai.RateLimitError) as refusal:
                chat(server)
            assert refusal.value.response.headers["retry-after"] == "1"
            assert server.metric("running_requests") == 1
            assert server.metric("cache_bytes") <= CAP * PER_TOKEN
            written = server.metric("decoded_tokens_total")
        assert [job.result().usage.completion_tokens for job in waiting] == [250] * 4
    wait_until(lambda: server.metric("cache_reserved_bytes") == 0)
    assert server.metric("decoded_tokens_total") - written < 4000
    assert server.metric("cache_bytes") == server.metric("cache_idle_bytes")


def test_a_client_that_gives_up_on_a_whole_answer_frees_its_memory(server):
    written, impatient = (
        server.metric("decoded_tokens_total"),
        server.client.with_options(timeout=0.5),
    )
    with pytest.raises(openai.APITimeoutError):
        impatient.chat.completions.create(messages=[user(TEXT)], **GREEDY | ENDLESS)
    wait_until(lambda: server.metric("running_requests") == 0)
    assert server.metric("decoded_tokens_total") - written < 4000


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "../other"}, 404, "only the model 'tiny'"),
        ({"policy": "planted:score"}, 400, "Unknown policy"),
        ({"policy": "graphkv:planted.score"}, 400, "Unknown policy"),
        ({"policy": "planted:score:snapkv"}, 400, "Unknown policy"),
        ({"repeat": "partrep(selector=planted:score)"}, 400, "only a built-in selector"),
        ({"repeat": "partrep(gate=gate.safetensors)"}, 400, "may not name a gate"),
        ({"repeat": "llmlingua(compressor=other)"}, 400, "does not offer"),
        ({"policy": "snapkv(kernel=99999999)"}, 400, "at most 256"),
        ({"policy": "ada:cake"}, 400, "Use global"),  # Found only while it is read.
        ({"policy": "ada:cake", "stream": True}, 400, "Use global"),
        ({"budget": 3}, 400, "below the 32"),
        ({"budget": True}, 400, "budget"),
        ({"budget": 700, "messages": [user("x" * 900)]}, 400, "allows 600"),
        ({"messages": [user("x" * 9000)]}, 400, "past the model's context"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [user(" ")]}, 400, "empty"),
        ({"messages": [user("\ud800")]}, 400, "JSON"),
        ({"messages": [user([{"type": "image_url", "image_url": {}}])]}, 400, "type image_url"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"logit_bias": {"999": 1}}, 400, "only 260 tokens"),
        ({"use_beam_search": True}, 400, "use_beam_search is not supported"),
        ({"n": 5}, 400, "at most 4 choices"),
        ({"budgett": 64}, 400, "budgett"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_gets_openais_error(server, change, status, cause):
    found, error = posted(server, json.dumps({"messages": [user(TEXT)]} | GREEDY | change))
    assert (found, cause in error["message"]) == (status, True), error
    assert error.keys() == {"message", "type", "param", "code"}


def test_the_client_knows_a_long_prompt_by_its_code(server):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, "x" * 9000)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="tiny", input="x")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b"[" * 9000], ids=lambda b: ascii(b[:3])
)
def test_a_body_that_is_no_request_is_refused(server, body):
    assert posted(server, body)[0] == 400


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    assert posted(server, None, {"Content-Length": str(10**10)})[0] == 413
    status, error = posted(server, iter([b" " * 9000] * 8), encode_chunked=True)
    assert (status, error["code"]) == (413, "request_too_large")


def test_the_command_refuses_before_the_weights_load(command, saved_model, no_weights):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for option, cause in [
            (f"--port={taken.getsockname()[1]}", "Cannot listen"),
            ("--max-cache=512", "size with its unit"),
            ("--max-cache=0", "size with its unit"),
            ("--max-body=0", "size with its unit"),
            ("--max-queue=0", "--max-queue must be"),
            ("--api-key=", "not empty"),
            ("--repeat=summary", "would stall"),
            ("--chat-template=missing.jinja", "Cannot read missing.jinja"),
        ]:
            status, _, error = command("serve", "--model", saved_model, "--port=0", option)
            assert (status, cause in error) == (1, True), error


def test_an_empty_key_in_the_environment_is_refused(command, saved_model, no_weights, monkeypatch):
    monkeypatch.setenv("KVSIFT_API_KEY", "")
    status, _, error = command("serve", "--model", saved_model, "--port=0")
    assert (status, "not empty" in error) == (1, True), error


@pytest.fixture
def started(command, saved_model, monkeypatch):
    """Starts a server in this process, and gives its service and its messages before it runs."""
    services = []

    def instead_of_http(service, *_):
        services.append(service)
        return SimpleNamespace(run=lambda _: None)

    def start(*options):
        status, _, said = command(
            "serve", "--model", saved_model, "--port=0", "--max-cache=1MiB", *options
        )
        assert status == 0, said
        return services[-1], said

    monkeypatch.setattr("kvsift.serve.app.HttpServer", instead_of_http)
    return start


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ([], "The policy is full. With no budget nothing is evicted.*`kvsift tune`"),
        (["--policy=full"], "The policy is full, with no budget, so nothing is evicted"),
        (["--policy=snapkv"], "The policy is snapkv, with a budget of 512"),
        (["--budget=25%"], "The policy is auto, with a budget of 0.25"),
    ],
)
def test_the_server_names_its_policy_and_budget(started, options, line):
    assert re.search(line, started(*options)[1])


def test_a_template_from_a_file_replaces_the_models(started, tmp_path):
    template = tmp_path / "notepad.jinja"
    template.write_bytes("Zoë asks:\r\n{{ messages[0].content }}".encode("utf-8-sig"))
    service, _ = started(f"--chat-template={template}")
    assert service._prompts.render([user("Why?")]) == "Zoë asks:\nWhy?"


def complete(server, prompt=TEXT, **extra):
    return server.client.completions.create(prompt=prompt, **GREEDY, extra_body=extra)


def test_logprobs_are_the_models_own_for_a_prompt_and_its_answer(server, tokenizer, letters):
    ids = tokenizer.encode(TEXT)
    options = {"echo": True, "logprobs": 2, "policy": "full", "logit_bias": letters}
    (choice,) = complete(server, ids, **options).choices
    assert choice.text.startswith(TEXT)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == list(range(len(choice.text)))
    whole = torch.tensor([tokenizer.encode(choice.text)])
    expected = tiny("llama", max_position_embeddings=8192)(whole).logits[0, :-1].log_softmax(-1)
    first, *found = choice.logprobs.token_logprobs
    assert first is None
    assert_equal(torch.tensor(found), expected.gather(1, whole[:, 1:].T)[:, 0])
    best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
    assert_equal(torch.tensor(best), expected.amax(-1))
    only = complete(server, ids, **options | {"max_tokens": 0})
    assert (only.choices[0].text, only.usage.completion_tokens) == (TEXT, 0)
    assert only.choices[0].logprobs.token_logprobs[1:] == found[: len(ids) - 1]


def test_a_chats_logprobs_spell_its_answer_whole_and_streamed(server):
    options = {"logprobs": True, "top_logprobs": 3}
    (choice,) = chat(server, **options).choices
    content = choice.logprobs.content
    assert [entry.logprob for entry in content] == [
        entry.top_logprobs[0].logprob for entry in content
    ]
    assert {len(entry.top_logprobs) for entry in content} == {3}
    spelled = bytes(byte for entry in content for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    assert "".join(entry.token for entry in content) == choice.message.content
    chunks = chat(server, stream=True, **options)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in content]


@pytest.mark.parametrize(
    "field",
    [
        {"repetition_penalty": 1.0},
        {"ignore_eos": True},
        {"top_k": 0},
        {"top_k": -1},
        {"stop": ""},
        {"temperature": 2, "min_p": 1},
    ],
    ids=str,
)
def test_vllms_fields_that_ask_for_nothing_change_nothing(server, field):
    assert complete(server, **field).choices[0].text == complete(server).choices[0].text


def test_stop_tokens_wait_for_min_tokens(server, tokenizer):
    (token,) = tokenizer.encode("a")
    options = {"logit_bias": {str(token): 100}, "stop_token_ids": [token]}
    assert complete(server, **options).usage.completion_tokens == 1
    assert complete(server, **options, min_tokens=5).usage.completion_tokens == 6
    assert complete(server, **options, max_tokens=10**6, budget=32).usage.completion_tokens == 1


def test_the_repetition_penalty_is_transformers(server, tokenizer):
    ids, model = tokenizer.encode("Once upon a time"), tiny("llama", max_position_embeddings=8192)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=12, repetition_penalty=3.0)
    assert complete(server, ids, repetition_penalty=3).choices[0].text == tokenizer.decode(
        expected[0, len(ids) :], skip_special_tokens=True
    )


def test_tokenize_counts_as_a_request_does(server, tokenizer):
    assert server.post("/tokenize", prompt="Hi")["tokens"] == tokenizer.encode("Hi")
    counted = server.post("/tokenize", messages=[user(TEXT)])
    assert (counted["count"], counted["max_model_len"]) == (chat(server).usage.prompt_tokens, 8192)


@pytest.mark.parametrize(("origin", "status"), [("http://page.test", 200), ("http://no.test", 400)])
def test_only_an_allowed_origin_passes_a_preflight(server, origin, status):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=20)
    headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    connection.request("OPTIONS", "/v1/chat/completions", headers=headers)
    with connection.getresponse() as reply:
        assert reply.status == status


def test_lm_evals_local_completions_scores_as_its_hf_type(server, long_model, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    class Full(LocalCompletionsAPI):
        def _create_payload(self, *args, **kwargs):
            return super()._create_payload(*args, **kwargs) | {"policy": "full"}

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    url = f"{server.url}/v1/completions"
    served = Full(base_url=url, model="tiny", tokenizer=str(long_model), batch_size=2)
    pairs = [(TEXT.strip(), " Yes"), ("A", " b"), ("Why?", " Because.")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    expected = HFLM(str(long_model), device="cpu", prefix_token_id=0).loglikelihood(requests)
    assert_equal(torch.tensor(served.loglikelihood(requests)), torch.tensor(expected))


def test_a_stop_signal_ends_streams_with_an_error_and_a_quiet_log(tmp_path, long_model):
    options = "--model", long_model, "--name=tiny", "--max-new-tokens=8000", "--max-batch=1"
    with serving(tmp_path, *options, "--max-cache=8MiB") as server, ThreadPoolExecutor() as pool:
        stream = chat(server, stream=True, n=16, **ENDLESS)
        waiting = pool.submit(chat, server, **ENDLESS)
        wait_until(lambda: server.metric("queued_requests") == 16)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert waiting.exception().code == "shutting_down"
    assert "Traceback" not in server.log.read_text()
