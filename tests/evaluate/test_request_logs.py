"""`tune` and `eval` on logs of requests, in each API that the server speaks."""

import json
from pathlib import Path

import pytest

from kvsift.errors import KvsiftError
from kvsift.report.advice import BudgetResult
from kvsift.text.prompts import Prompts
from support.agent_loop import ARGUMENTS, in_each_api
from support.evaluating import records, tasks_of, write_lines
from support.models import byte_tokenizer
from support.scripted import ANSWER, TEMPLATE, scripted
from support.service import Service

USER = {"role": "user", "content": "Text.\n\nWho?"}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr("kvsift.report.run_page.run_plots", lambda _: {})


def read(tmp_path, *rows):
    write_lines(tmp_path / "log.jsonl", rows)
    return tasks_of(byte_tokenizer(TEMPLATE), tmp_path / "log.jsonl")["log.jsonl"]


def test_a_request_without_tools_is_one_example_in_any_api(tmp_path):
    answer = {"role": "assistant", "content": "Ann."}
    chat = [{"role": "Developer", "content": "Be brief."}, USER]
    rows = [{"messages": [*chat, answer]}, {"body": {"messages": chat}}]
    rows += [{"instructions": "Be brief.", "input": USER["content"], "latency": 3}]
    rows += [{"input": [chat[0] | {"role": "developer"}, USER], "text": {"verbosity": "low"}}]
    rows += [{"params": {"system": "Be brief.", "messages": [USER, answer], "max_tokens": 9}}]
    assert [(e.history, e.context, e.question) for e in read(tmp_path, *rows)] == 5 * [
        ((("system", "Be brief."),), "Text.\n\n", "Who?")
    ]


def test_a_request_with_tools_is_one_example_in_any_api(tmp_path):
    bodies = in_each_api(["06:00"])
    logged_answer = {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"}
    bodies["responses"]["input"].append(logged_answer)
    bodies["chat"]["messages"][2]["tool_calls"][0]["function"]["arguments"] = ARGUMENTS
    *same, other = read(tmp_path, *bodies.values(), in_each_api(["07:00"])["chat"])
    assert len({example.digest for example in same}) == 1
    assert (other.digest != same[0].digest, other.question) == (True, "07:00")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "not text"),
        ({"model": "a", "input": "Hi", "previous_response_id": "a"}, "previous_response_id"),
        ({"input": "Hi", "tools": [{"type": "web_search"}]}, "type web_search"),
        ({"url": "/v1/embeddings", "body": {"model": "a", "input": "Hi"}}, "/v1/embeddings"),
        ({"input": [USER | {"tool_calls": [{}]}]}, "tool_calls"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "call_id: Field required"),
        ({"messages": [USER], "tools": [{}]}, "tools.0.function: Field required"),
        ({"messages": [{"role": "tool", "content": "06:00"}]}, "no turn of the user's"),
    ],
)
def test_a_request_that_the_server_would_refuse_is_left_out(tmp_path, row, cause):
    with pytest.warns(UserWarning, match=f"Left out 1 of the 2 requests.*line 2: .*{cause}"):
        assert len(read(tmp_path, {"messages": [USER]}, row)) == 1
    with pytest.raises(KvsiftError, match=f"No request in .* can be run.*{cause}"):
        read(tmp_path, row)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": None}, "not a list of objects"),
        ({"input": "2+2?", "model": "a", "answer": "4"}, "has no context"),
    ],
)
def test_a_malformed_row_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(KvsiftError, match=f"line 1.*{cause}"):
        read(tmp_path, row)


def test_a_request_keeps_its_own_switch_for_thinking(tmp_path):
    prompts = Prompts(byte_tokenizer(TEMPLATE))
    rows = {"messages": [USER]}, {"messages": [USER], "thinking": {"type": "adaptive"}}
    examples = read(tmp_path, *rows)
    turns = [example.turn(prompts) for example in examples]
    # The scripted template ends in 1 if thinking is on, and otherwise in 3.
    assert [prompts.decode(turn.encode(turn.text))[-1] for turn in turns] == ["3", "1"]
    assert {example.context for example in examples} == {"Text.\n\n"}


@pytest.mark.parametrize("options", [{}, {"cache_bits": 8}], ids=str)
def test_tune_measures_the_answers_that_the_server_gives(command, saved_model, model, options):
    bodies = [in_each_api(["06:00"] * step) for step in range(3)]
    write_lines("log.jsonl", [body[api] for body, api in zip(bodies, bodies[0], strict=True)])
    Path("tools.jinja").write_text(TEMPLATE)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    tune = "tune", "log.jsonl", "--model", saved_model, "--budget=48", "--max-new-tokens=20", *flags
    assert "give --chat-template FILE" in command(*tune, "--output=run")[2]
    status, _, err = command(*tune, "--output=run", "--chat-template=tools.jinja")
    assert status == 0, err
    service = Service(model, byte_tokenizer(TEMPLATE), **options)
    for record, body in zip(records(), bodies, strict=True):
        (outcome,) = (o for label, o in record["outcomes"].items() if label.startswith("auto@48"))
        assert outcome["output"] == service.answer(**body["chat"], max_tokens=20).text
        job = service.jobs[-1]
        assert outcome["kept_tokens"] == job.usage.kept_tokens == 48 + len(job.prompt.tools) > 48
    Path("tools.jinja").write_text(f"{TEMPLATE} ")
    err = command(*tune, "--output=run", "--chat-template=tools.jinja")[2]
    assert "another --chat-template" in err


@pytest.mark.parametrize("policy", ["auto", "h2o"])
def test_an_answer_that_is_a_call_is_compared(command, policy):
    for part in scripted():
        part.save_pretrained("model")
    write_lines("log.jsonl", [in_each_api(results)["anthropic"] for results in ([], ["06:00"])])
    options = "--model=model", "--budget=48", f"--policy={policy}", "--output=run", "--json"
    status, out, err = command("tune", "log.jsonl", *options)
    assert status == 0, err
    assert json.loads(out)["budgets"][0]["rate"] == 1
    found, label = records(), f"{policy}@48"
    outputs = [record["outcomes"][label]["output"] for record in found]
    assert outputs == ['tide({"port": "Dover"})', ANSWER]
    # A change of case is no change in a text, but it is one in an argument.
    for record in found:
        outcome = record["outcomes"][label]
        outcome |= json.loads(json.dumps(outcome).replace("Dover", "dover").replace("At", "at"))
    (changed,) = BudgetResult.of(found, label, "48").changed
    assert changed.found == 'tide({"port": "dover"})'
