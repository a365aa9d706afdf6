import io
import json
import sys
from pathlib import Path

import pytest

import kvsift
from kvsift import PartRep, Reader, errors
from support.models import tiny
from support.repeating import CUE, QUESTION, SAID, TEXT, random_gate, user

RANDOM = "partrep(selector=random)"
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    user("Earlier"),
    {"role": "assistant", "content": None, "tool_calls": []},
    user("漢字 and 🦊 too") | {"name": "me"},
]


@pytest.fixture
def run(command, saved_model):
    Path("doc.txt").write_text(TEXT)

    def run(name, *options, file="doc.txt"):
        usual = [QUESTION, "--max-new-tokens=6", "--json"] if name == "ask" else []
        return command(name, file, *usual, "--model", saved_model, "--device=cpu", *options)

    return run


def test_ask_takes_options_in_flags_or_brackets(run, model, tokenizer):
    method = PartRep(selector="surprisal", tau=0.3, window="word", cap=0.5, connector="So, again:")
    expected = Reader(model, tokenizer, repeat=method).ask(TEXT, QUESTION, max_new_tokens=6)
    flags = "--selector=surprisal", "--window=word", "--cap=0.5", "--connector=So, again:"
    _, out, err = run("ask", "--repeat=partrep(tau=0.3)", *flags)
    figures = json.loads(out)
    assert figures["answer"] == expected.text
    assert figures["repeated_tokens"] == expected.repeated_tokens > 0
    assert figures["kept_tokens"] == figures["read_tokens"] > figures["prompt_tokens"]
    assert f"Repeated {expected.repeated_tokens} tokens" in err
    assert json.loads(run("ask", "--repeat=full", "--budget=50")[1])["kept_tokens"] == 50
    assert json.loads(run("ask")[1])["repeated_tokens"] == 0


def test_with_no_gate_one_line_gives_the_command_that_trains_one(run, saved_model):
    status, _, err = run("ask", "--repeat=partrep")
    (line,) = (line for line in err.splitlines() if "gate" in line.replace(str(saved_model), ""))
    assert status == 0
    assert line.endswith(f"kvsift gate train CORPUS --model {saved_model}")


def test_a_model_that_cannot_evict_still_repeats(run, tokenizer):
    tiny("bloom").save_pretrained("bloom")
    tokenizer.save_pretrained("bloom")
    status, out, err = run("ask", "--model=bloom", "--repeat=partrep", "--compile")
    assert status == 0, err
    assert min(json.loads(out)["repeated_tokens"], json.loads(out)["cache_bytes"]) > 0
    assert "decodes uncompiled" in err
    assert "bypasses" in run("ask", "--model=bloom", "--repeat=partrep", "--budget=64")[2]


def test_repeat_prints_exactly_the_rewritten_text(run, model, tokenizer):
    expected = kvsift.rewrite(model, tokenizer, SAID, RANDOM)
    assert expected.startswith(SAID + CUE)
    assert run("repeat", QUESTION, "--repeat", RANDOM)[:2] == (0, expected)
    as_messages = run("repeat", QUESTION, "--repeat", RANDOM, "--format=messages")[1]
    assert json.loads(as_messages) == [user(expected)]
    whole = run("repeat", QUESTION, "--repeat", RANDOM, "--format=template")[1]
    assert whole == f"<|start|>user\n{expected}<|end|>\n<|start|>assistant\n"
    raw = kvsift.rewrite(model, tokenizer, TEXT, RANDOM, raw=True)
    assert run("repeat", "--raw", "--repeat", RANDOM)[1] == raw


def test_repeat_changes_only_the_users_last_message(run, monkeypatch):
    expected = [*MESSAGES[:3], MESSAGES[3] | {"content": "漢字 and 🦊 too\n\n漢字 and 🦊 too"}]
    Path("chat.json").write_text(json.dumps(MESSAGES, ensure_ascii=False), "utf-16")
    assert json.loads(run("repeat", "--repeat=full", file="chat.json")[1]) == expected
    request = json.dumps({"model": "m", "messages": MESSAGES}).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(request)))
    out = run("repeat", "--repeat=full", "--messages", file="-")[1]
    assert json.loads(out) == {"model": "m", "messages": expected}


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize("name", ["ask", "repeat"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tau=0"], "tau must be a number above 0 and at most 1"),
        (["--tau=1.2"], "tau must be"),
        (["--cap=lots"], "The cap 'lots'"),
        (["--repeat=partrep(tau=0.2)", "--tau=0.3"], "once"),
        (["--gate=absent.safetensors"], "there is no file"),
        (["--gate=doc.txt"], "damaged, or not a gate"),
        (["--gate=other.safetensors"], "architecture qwen3, not llama"),
        (["--selector=gate"], "No gate fits"),
        (["--repeat=full"], "fit the model's context of 1,024, but with its repetition"),
        (["--tau=0.9"], "but with its repetition"),
        (["--repeat=llmlingua"], "pip install llmlingua"),
    ],
)
def test_bad_options_get_one_line_before_the_weights_load(
    run, name, options, message, tokenizer, monkeypatch
):
    Path("doc.txt").write_text(TEXT * 9)
    random_gate(Path("other.safetensors"), tiny("qwen3"), tokenizer)
    monkeypatch.setattr(errors, "installed", lambda _: False)
    status, out, err = run(name, "--repeat=partrep", *options)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        (["ask", "--tau=0.3"], "x", "Add --repeat"),
        (["repeat", "--repeat=echo"], "x", "no text can do"),
        (["repeat", "--format=json"], "x", "Unknown format"),
        (["repeat", "--raw", "--format=template"], "x", "--raw"),
        (["repeat", "--messages"], "[{", "is not JSON"),
        (["repeat", "--messages"], '{"prompt": "x"}', "a list of messages"),
        (["repeat", "--messages"], '["x"]', '"role"'),
        (["repeat", "--messages"], "[]", "no turn of the user's"),
        (["repeat", "--messages"], '[{"role": "user", "content": 5}]', "must be a str"),
    ],
)
def test_bad_input_is_named(run, arguments, content, message):
    Path("doc.txt").write_text(content)
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err
