"""`kvsift serve` on a GGUF file."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from kvsift import load_gguf
from llama_engine.tiny_files import SMALL
from support.agent_loop import in_each_api
from support.evaluating import records, write_lines
from support.scripted import TEMPLATE
from support.service import PER_TOKEN, Service
from support.serving import KEY, serving, wait_until

NOTES = "The boiler burns pellets. The tide comes in at noon. " * 12
TOOLS_TEMPLATE = """{% if tools %}<|im_start|>system
{{ tools | tojson }} Call one within <tool_call></tool_call>.<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
PLACE = {
    "type": "object",
    "properties": {"place": {"enum": ["pot", "café"]}, "sure": {"type": "boolean"}},
    "required": ["place", "sure"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (template := tmp_path_factory.mktemp("server") / "tools.jinja").write_text(TOOLS_TEMPLATE)
    options = "--model", SMALL, "--budget=64", "--chat-template", template, "--name=small"
    with serving(template.parent, *options) as running:
        yield running


def ask(server, messages, **options):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    options = {"max_tokens": 20, "temperature": 0} | options
    return server.client.chat.completions.create(model="small", messages=messages, **options)


def test_clients_at_once_each_get_their_own_answer(server):
    colours, before = ["blue", "green", "yellow", "purple"], server.metric("decode_steps_total")

    def answer(colour):
        question = f"{NOTES}The key is under the {colour} pot.\n\nWhere is the key?"
        policy = "full" if colour == "green" else "auto"
        return ask(server, question, extra_body={"min_tokens": 20, "policy": policy})

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(answer, colours))
    for colour, reply in zip(colours, replies, strict=True):
        assert f"{colour} pot" in reply.choices[0].message.content
    assert server.metric("decode_steps_total") - before < 4 * 19


@pytest.mark.parametrize("policy", ["auto", "full"])
def test_a_later_turn_reuses_the_cache(server, policy):
    messages = [{"role": "user", "content": f"{NOTES * 3}\n\nWhat burns?"}]
    options = {"policy": policy, "cache_salt": policy}
    first = ask(server, messages, extra_body=options)
    messages += [{"role": "assistant", "content": first.choices[0].message.content}]
    second = ask(server, [*messages, {"role": "user", "content": "When?"}], extra_body=options)
    assert [r.usage.prompt_tokens_details.cached_tokens for r in (first, second)] == [0, 256]


def test_schemas_and_tools(server):
    format = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    reply = ask(server, f"{NOTES}Where?", response_format=format, max_tokens=40, n=2, temperature=1)
    tools = [{"type": "function", "function": {"name": "look", "parameters": PLACE}}]
    called = ask(server, "Look for the key.", tools=tools, tool_choice="required", max_tokens=60)
    (call,) = called.choices[0].message.tool_calls
    for text in *(choice.message.content for choice in reply.choices), call.function.arguments:
        assert json.loads(text)["place"] in ("pot", "café")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_prompts_logprobs_and_bad_requests(server):
    reply = server.client.completions.create(
        model="small", prompt="The tide comes in", echo=True, logprobs=2, max_tokens=1
    )
    assert "".join(reply.choices[0].logprobs.tokens) == reply.choices[0].text
    with pytest.raises(openai.BadRequestError, match="Use even:trail"):
        ask(server, "Hello", extra_body={"policy": "trail"})
    with pytest.raises(openai.BadRequestError, match="context"):
        ask(server, "x" * 200_000)
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(model="small", prompt=[10**6])


@pytest.mark.parametrize("policy", ["auto", "full"])
def test_a_client_that_leaves_stops_its_prefill(server, policy):
    body = json.dumps({"model": "small", "prompt": NOTES * 50, "policy": policy, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    before = server.metric("prompt_tokens_total")
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as client:
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.metric("running_requests") == 1)
    # The whole prefill would take a minute or more.
    wait_until(lambda: server.metric("running_requests") == 0, seconds=20)
    assert server.metric("prompt_tokens_total") == before
    assert ask(server, "Hello").choices[0].message.content


@pytest.mark.parametrize("policy", ["auto", "full"])
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_long_answers_wait_for_room_and_are_as_they_would_be_alone(
    files, monkeypatch, name, policy
):
    monkeypatch.setattr("kvsift.serve.admission.INITIAL_ANSWER_TOKENS", 24)
    model, options = files.load(name), {"max_tokens": 300, "ignore_eos": True}
    texts = [NOTES[index:100] for index in range(3)]
    probe = Service(*model, policy, new_tokens=None)
    probe.submit(texts[0], **options)
    slots = 7 * probe.jobs[0].reserved_bytes // 2 // PER_TOKEN
    service = Service(*model, policy, slots, new_tokens=None)
    for text in texts:
        service.submit(text, **options)
    together, lengths = service.results(), [len(job.tokens) for job in service.jobs]
    assert lengths[0] == 300 > lengths[2]
    for text, answer, length in zip(texts, together, lengths, strict=True):
        messages = [{"role": "user", "content": text}]
        alone = Service(*model, policy, new_tokens=length)
        assert answer == alone.answer(messages=messages, ignore_eos=True).text


def test_tune_keeps_the_tools_as_the_server_does(files, command):
    bodies = in_each_api(["06:00"])
    write_lines("log.jsonl", [bodies["responses"]])
    Path("tools.jinja").write_text(TEMPLATE)
    options = "--model", files["llama"], "--dtype=float32", "--chat-template=tools.jinja"
    status, _, err = command("tune", "log.jsonl", *options, "--budget=48", "--max-new-tokens=20")
    assert status == 0, err
    model, tokenizer = load_gguf(files["llama"], dtype="float32")
    tokenizer.chat_template = TEMPLATE
    served = Service(model, tokenizer).answer(**bodies["chat"], max_tokens=20)
    assert records("kvsift-tune")[0]["outcomes"]["auto@48"]["output"] == served.text
