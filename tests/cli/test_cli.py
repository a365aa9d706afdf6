import io
import json
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import kvsift
from kvsift import errors

TEXT = "Sphinx of black quartz, judge my vow.\n" * 5
COMMAND = [sys.executable, "-m", "kvsift"]


@pytest.fixture
def ask(command, saved_model):
    Path("doc.txt").write_text(TEXT)

    def run(*options, file="doc.txt", question="Who?"):
        usual = ["--model", saved_model, "--budget=40", "--max-new-tokens=8", "--device=cpu"]
        return command("ask", file, question, *usual, *options)

    return run


def as_json(result):
    assert result[0] == 0, result[2]
    return json.loads(result[1])


def test_the_answer_goes_to_stdout_and_its_costs_to_stderr(ask, model, tokenizer):
    expected = kvsift.Reader(model, tokenizer, budget=40).ask(TEXT, "Who?", max_new_tokens=8)
    status, out, err = ask()
    assert (status, out) == (0, expected.text + "\n")
    assert f"Kept 40 of {expected.prompt_tokens} tokens: 15.0 KiB of cache, against" in err
    assert "First token after" in err
    assert "tokens/s" in err
    figures = as_json(ask("--json"))
    assert figures["answer"] == expected.text
    assert (figures["kept_tokens"], figures["cache_bytes"]) == (40, 40 * 384)
    assert figures["full_cache_bytes"] == figures["prompt_tokens"] * 384
    assert min(figures["ttft_s"], figures["tokens_per_s"]) > 0


def test_full_evicts_nothing(ask):
    figures = as_json(ask("--json", "--policy=full", "--budget=1"))
    assert figures["kept_tokens"] == figures["prompt_tokens"] > 200
    assert figures["cache_bytes"] == figures["full_cache_bytes"]


def test_the_modes_reach_the_reader(ask, model, tokenizer):
    Path("doc.txt").write_text(TEXT * 6)
    assert "read it with renumber" in ask()[2]
    figures = as_json(ask("--json", "--renumber", "--chunk=99", "--hold", "--cache-bits=8"))
    mode = {"renumber": True, "chunk": 99, "hold": True, "cache_bits": 8}
    expected = kvsift.Reader(model, tokenizer, budget=40, **mode).ask(
        TEXT * 6, "Who?", max_new_tokens=8
    )
    assert (figures["answer"], figures["cache_bytes"]) == (expected.text, (40 - 4) * 108)


def test_standard_input(ask, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    assert ask(file="-")[:2] == ask()[:2]


def test_a_scorer_in_the_working_folder(ask):
    Path("mine.py").write_text("def newest(layer):\n    return layer.positions + 1\n")
    assert ask("--policy=graphkv:mine:newest")[:2] == ask("--policy=graphkv:streaming(sinks=0)")[:2]


def test_options_reach_the_model(ask, model, quantisable_model):
    get_peft_model(model, LoraConfig(init_lora_weights=False, lora_alpha=64)).save_pretrained(
        "lora"
    )
    plain = ask()[1]
    for option in ("--adapter=lora", "--temperature=5", "--num-beams=4"):
        status, out, _ = ask(option, "--seed=0")
        assert status == 0
        assert out != plain, option
    larger = "--json", f"--model={quantisable_model}"
    assert as_json(ask(*larger, "--quantize=4bit"))["answer"] != as_json(ask(*larger))["answer"]
    assert as_json(ask("--json", "--dtype=bfloat16"))["cache_bytes"] == 40 * 192


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ([], {"file": "empty.txt"}, "empty.txt is empty"),
        ([], {"file": "binary.txt"}, "binary.txt is binary"),
        ([], {"file": "[red]gone.txt"}, "Cannot read [red]gone.txt: No such file"),
        ([], {"file": "llama"}, "The folder llama holds no .txt"),
        ([], {"file": "long.txt"}, "past the model's context of 1,024"),
        ([], {"question": " "}, "question is empty"),
        (["--budget=8"], {}, "8 tokens is below the 32"),
        (["--budget=2KiB"], {}, "is below the 32"),
        (["--budget=-1"], {}, "The budget '-1'"),
        (["--policy=snapvk"], {}, "Did you mean 'snapkv'"),
        (["--policy=snapkv(windw=4)"], {}, "Did you mean 'window'"),
        (["--budgte=64"], {}, "--budget"),
        (["--max-new-tokens=0"], {}, "max_new_tokens must be"),
        (["--max-new-tokens=many"], {}, "'--max-new-tokens'"),
        (["--model=./absent"], {}, "no such folder"),
        (["--model=."], {}, "Cannot load the model '.'"),
        (["--model=./bloom"], {}, "bloom models"),
        (["--model=./llama"], {}, "tokenizer"),
        (["--adapter=./absent"], {}, "Cannot load the adapter"),
        (["--dtype=bfloat"], {}, "Did you mean 'bfloat16'"),
        (["--quantize=4bits"], {}, "Did you mean '4bit'"),
        (["--device=cuda:99"], {}, "Cannot use the device 'cuda:99'"),
    ],
)
@pytest.mark.usefixtures("no_weights")
def test_bad_input_gets_one_line_before_the_weights_load(ask, options, inputs, message):
    Path("empty.txt").touch()
    Path("binary.txt").write_bytes(bytes(range(256)))
    Path("long.txt").write_text(TEXT * 10)
    for family in ("bloom", "llama"):
        AutoConfig.for_model(family).save_pretrained(family)
    status, out, err = ask(*options, **inputs)
    assert (status > 0, out, err.count("\n")) == (True, "", 1), err
    assert message in err


def test_the_revision_reaches_the_configuration_the_tokenizer_and_the_weights(ask, monkeypatch):
    spies = []
    for loader in (AutoConfig, AutoTokenizer, AutoModelForCausalLM):
        spies.append(mock.Mock(wraps=loader.from_pretrained))
        monkeypatch.setattr(loader, "from_pretrained", spies[-1])
    assert ask("--revision=v2")[0] == 0
    assert [spy.call_args_list[0].kwargs["revision"] for spy in spies] == ["v2"] * 3


def test_a_huge_file_is_refused_from_its_start(ask):
    Path("huge.txt").write_text(TEXT * 1000)
    assert "has over 16," in ask(file="huge.txt")[2]


def test_a_missing_extra_says_how_to_install_it(ask, monkeypatch):
    monkeypatch.setattr(errors, "installed", lambda _: False)
    assert "pip install peft" in ask("--adapter=.")[2]
    assert ask()[0] == 0


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "kvsift", "ask", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--budget" in done.stdout
    assert "kvsift.cli" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("how", ["Ctrl-C", "a closed pipe"])
def test_the_answer_streams_and_can_be_abandoned_quietly(saved_model, tmp_path, how):
    (tmp_path / "doc.txt").write_text("Hi.")
    arguments = [
        "ask",
        tmp_path / "doc.txt",
        "Who?",
        "--model",
        saved_model,
        "--max-new-tokens=990",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if how == "Ctrl-C" else process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == (130 if how == "Ctrl-C" else 1)
    assert "Traceback" not in errors
    assert "Kept" not in errors


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        (f"--budget={'9' * 5000}", "not a positive number"),
        ("--policy=" + "graphkv:" * 1200, "wrappers"),
    ],
    ids=["digits", "wrappers"],
)
def test_an_absurd_option_gets_one_line(ask, option, cause):
    status, _, err = ask(option)
    assert (status, cause in err, err.count("\n")) == (1, True, 1)


def test_a_full_disk_gets_one_line(ask, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(sys.modules["kvsift.cli.ask"], "write", full)
    monkeypatch.setattr("sys.stdout", sys.stdout)
    assert ask()[2].endswith("error: No space left on device.\n")
