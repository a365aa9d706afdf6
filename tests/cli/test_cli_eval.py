"""`kvsift eval` and its folder."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from kvsift.evaluate import runner
from support.evaluating import assert_same_records, records, write_lines, write_questions
from support.models import tiny
from support.repeating import random_gate


@pytest.fixture
def jobs(monkeypatch):
    """Fills with the labels that each example is run with."""
    ran, sweep_example = [], runner.sweep_example

    def recording(*job):
        ran.append([setting.label for setting in job[-1]])
        return sweep_example(*job)

    monkeypatch.setattr(runner, "sweep_example", recording)
    return ran


def test_modes_are_swept_and_named(evaluate):
    status, _, err = evaluate("--policy=full,knorm", "--budget=20", "--cache-bits=none,8")
    assert status == 0, err
    rows = csv.DictReader(Path("run/results.csv").read_text("utf-8-sig").splitlines())
    sizes = {row["setting"]: float(row["cache_bytes"]) for row in rows}
    assert sizes["full with(cache_bits=8)"] == pytest.approx(sizes["full"] * 9 / 32)
    assert sizes["knorm@20 with(cache_bits=8)"] == sizes["knorm@20"] * 9 / 32
    assert "--chunk takes whole numbers or none, not 'x'" in evaluate("--chunk=x")[2]


def test_one_command_gives_a_table_csv_and_a_page(evaluate, command):
    status, out, err = evaluate("--policy=full,snapkv", "--budget=64", "--time=1")
    assert status == 0, err
    assert all(
        part in out for part in ("snapkv@64", "question in view", "Against full", "Tokens/s")
    )
    assert "Examples: 4 of 4" in err
    full, snapkv = csv.DictReader(Path("run/results.csv").read_text("utf-8-sig").splitlines())
    assert (full["setting"], snapkv["examples"]) == ("full", "4")
    assert float(snapkv["cache_bytes"]) == 64 * 3 * 2 * 2 * 8 * 4 < float(full["cache_bytes"])
    manifest = json.loads(Path("run/run.json").read_text())
    assert (manifest["format"], manifest["conditions"]["seed"]) == (1, 0)
    assert {"kvsift", "torch", "transformers"} < manifest["versions"][0].keys()
    Path("run/report.html").unlink()
    assert command("report", "run")[1] == out
    assert Path("run/report.html").exists()


def test_a_run_takes_more_settings_and_samples_and_repeats_nothing(evaluate, jobs):
    evaluate("--policy=knorm", "--budget=10", "--samples=2")
    evaluate("--policy=knorm", "--budget=10,20", "--samples=3")
    assert jobs[2:] == [["knorm@20"], ["knorm@20"], ["full", "knorm@10", "knorm@20"]]
    assert "Not yet run on all 4 examples: knorm@20" in evaluate("--policy=knorm", "--budget=10")[1]
    evaluate("--policy=knorm", "--budget=10,20")
    evaluate("--policy=knorm", "--budget=10,20", "--output=straight")
    assert_same_records(records(), records("straight"))


def test_running_out_of_memory_is_recorded_and_tried_again(evaluate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvsift.engine.decode.Decoder.step", lambda *_, **__: bytearray(2**60))
        status, out, _ = evaluate("--samples=1")
    assert (status, records()[0]["outcomes"]["full"]) == (0, {"failure": "out of memory"})
    assert "full: 1 out of memory" in out
    assert "out of memory" not in evaluate("--samples=1")[1]


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_it_resumes_to_the_same_records(evaluate, saved_model, jobs):
    write_questions(count=12)
    options = ["--policy=knorm", "--budget=10"]
    usual = ["--model", saved_model, "--device=cpu", "--max-new-tokens=3", "--output=run"]
    arguments = [sys.executable, "-m", "kvsift", "eval", "mine.csv", *usual, *options]
    process = subprocess.Popen(arguments, env=os.environ)
    while not list(Path().glob("run/records/*/*.json")) and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    kept = len(records())
    assert evaluate(*options)[0] == 0
    assert len(jobs) == 12 - kept
    evaluate(*options, "--output=straight")
    assert_same_records(records(), records("straight"))


def test_a_run_refuses_anything_else_and_stays_as_it_was(evaluate, tokenizer, model, own_gates):
    random_gate(own_gates / "a.safetensors", model, tokenizer)
    assert evaluate("--repeat=partrep")[0] == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    model.model.layers[1].mlp.up_proj.weight.mul_(1.01)
    for name, other in {"tuned": model, "qwen": tiny("qwen3")}.items():
        other.save_pretrained(name)
        tokenizer.save_pretrained(name)
    write_questions("other.csv")
    random_gate(own_gates / "a.safetensors", model, tokenizer, seed=1)
    refusals = {
        "another model, ": evaluate("--model=qwen"),
        "another model: other weights": evaluate("--model=tuned"),
        "--dtype float32, not bfloat16": evaluate("--dtype=bfloat16"),
        "--question in-view, not before": evaluate("--question=before"),
        "--num-beams 1, not 2": evaluate("--num-beams=2"),
        "other data (mine.csv)": evaluate(tasks=["other.csv"]),
        "mine.csv, line 2 differs": evaluate("--metric=f1"),
        "another gate": evaluate("--repeat=partrep"),
    }
    Path("mine.csv").write_text(Path("mine.csv").read_text().replace("is 2", "is 9"))
    refusals["mine.csv, line 4 differs"] = evaluate()
    for message, (status, _, err) in refusals.items():
        assert status == 1
        assert message in err.splitlines()[-1]
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*.*")}


def test_damage_and_later_formats_are_named(evaluate, command):
    assert "holds no run" in command("report", "run")[2]
    evaluate("--samples=1")
    (record,) = Path("run").glob("records/*/*.json")
    record.write_text("{")
    assert f"{record} is damaged" in evaluate()[2]
    Path("run/run.json").write_text('{"format": 2}')
    assert "Upgrade kvsift" in command("report", "run")[2]


def test_a_folder_of_the_users_own_files_loses_none(evaluate):
    write_questions("examples.csv")
    assert "examples.csv is not from a run" in evaluate("--output=.")[2]


def test_a_run_in_format_1_opens_and_goes_on(evaluate, command, jobs, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "run-1", "run")
    assert "knorm@10" in command("report", "run")[1]
    stored = json.loads(Path("run/run.json").read_text())["model"]["weights"]
    # Another torch may draw other random weights.
    monkeypatch.setattr("kvsift.workers.local.weights_digest", lambda _: stored)
    status, out, err = evaluate("--policy=knorm", "--budget=10", "--samples=2")
    assert (status, jobs) == (0, [["full", "knorm@10"]]), err
    assert "Tokens/s" in out


def test_a_preset_trains_its_gates_and_runs(evaluate):
    row = {"question": "Sky?", "choices": {"text": ["a", "b"], "label": "AB"}, "answerKey": "B"}
    write_lines("data/arc_challenge.jsonl", [row])
    write_lines(
        "data/corpus/c.jsonl", [{"text": f"{n} and then some more words"} for n in range(9)]
    )
    status, out, err = evaluate(
        "--preset=partrep-table-7", "--data=data", "--dtype=float32", tasks=()
    )
    assert status == 0, err
    assert "repeat:partrep(gate=keys-32)" in out
    settings = json.loads(Path("run/run.json").read_text())["settings"].values()
    assert len({setting["gate"] for setting in settings}) == 4
    assert len(list(Path("run/gates").iterdir())) == 3


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--policy=knorm,snapvk", "Did you mean 'snapkv'"),
        ("--policy=snapkv(window=4", "Cannot read the policy"),
        ("--budget=64,8", "below the 32"),
        ("--budget=1KiB", "bytes at"),
        ("--repeat=partrep(tau=0.1|2)", "tau must be"),
        ("--repeat=partrep(selector=gate)", "No gate fits"),
        ("--repeat=full@m", "Only partrep"),
        ("--repeat=partrep@./nowhere", "no such folder"),
        ("--baseline=snapkv", "Unknown baseline"),
        ("--question=after", "Choose from: in-view, before"),
        ("--metric=F1", "Did you mean 'f1'"),
        ("--samples=0", "--samples must be"),
        ("--data=mine.csv", "not a folder"),
        ("--output=mine.csv", "mine.csv"),
        ("--output=busy", "Another evaluation"),
        ("--preset=graphkv-table1", "Did you mean 'graphkv-table-1'"),
        ("--workers=2", "Add --ray"),
    ],
)
def test_bad_options_get_one_line_before_the_weights_load(evaluate, option, message):
    with filelock.FileLock("busy/lock"):
        status, out, err = evaluate(option)
    assert (status, out) == (1, "")
    (line,) = err.splitlines()
    assert message in line
