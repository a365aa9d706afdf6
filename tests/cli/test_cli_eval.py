"""`kvsift eval` and its folder."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from kvsift.evaluate import runner
from kvsift.gate import file
from kvsift.paged.prefill import Prefill
from support.evaluating import assert_same_records, records, write_lines, write_questions
from support.models import tiny
from support.repeating import random_gate


@pytest.fixture
def jobs(monkeypatch):
    """Fills with the labels that each example is run with. No time goes on the page's plots."""
    monkeypatch.setattr("kvsift.report.run_page.run_plots", lambda _: {})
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
    assert (manifest["format"], manifest["conditions"]["seed"]) == (2, 0)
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
        patch.setattr("kvsift.paged.decode.Decoder.step", lambda *_, **__: bytearray(2**60))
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


def test_a_run_refuses_anything_else_and_stays_as_it_was(
    evaluate, tokenizer, model, user_gate_folder
):
    random_gate(user_gate_folder / "a.safetensors", model, tokenizer)
    assert evaluate("--repeat=partrep")[0] == 0
    before = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    model.model.layers[1].mlp.up_proj.weight.mul_(1.01)
    for name, other in {"tuned": model, "qwen": tiny("qwen3")}.items():
        other.save_pretrained(name)
        tokenizer.save_pretrained(name)
    write_questions("other.csv")
    random_gate(user_gate_folder / "a.safetensors", model, tokenizer, seed=1)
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
    Path("run/run.json").write_text('{"format": 3}')
    assert "Upgrade kvsift" in command("report", "run")[2]


def test_a_folder_of_the_users_own_files_loses_none(evaluate):
    write_questions("examples.csv")
    assert "examples.csv is not from a run" in evaluate("--output=.")[2]


@pytest.fixture
def run_in_format_1(evaluate, monkeypatch):
    """Copies a released run into `run`, and returns the path of its one record."""
    shutil.copytree(Path(__file__).parents[1] / "formats" / "run-1", "run")
    stored = json.loads(Path("run/run.json").read_text())["model"]["weights"]
    # Another torch may draw other random weights.
    monkeypatch.setattr("kvsift.integrations.transformers.model.weights_digest", lambda _: stored)
    return next(Path("run").glob("records/*/*.json"))


def test_a_run_in_format_1_opens_and_goes_on(evaluate, command, jobs, run_in_format_1):
    before, out = records()[0]["outcomes"], command("report", "run")[1]
    assert all(part in out for part in ("knorm@10", "recorded by an earlier release: 1."))
    status, out, err = evaluate("--policy=knorm", "--budget=10", "--samples=2")
    assert (status, jobs) == (0, [["full", "knorm@10"]]), err
    assert all(part in out for part in ("Tokens/s", "length: 4 of 4"))
    assert "earlier release" not in out
    after = records()[0]["outcomes"]
    assert all(before[label].items() < after[label].items() for label in before)


def test_a_run_keeps_the_reading_of_graphkv_that_it_began_with(evaluate, command, jobs):
    def kl(run, policy):
        return [row["outcomes"][f"{policy}:knorm@20"]["kl"] for row in records(run)]

    plain, product = "graphkv(neighbours=4)", "graphkv(combine=product,neighbours=4)"
    evaluate(f"--policy={plain}:knorm,{product}:knorm", "--budget=20", "--output=new")
    assert kl("new", plain) != pytest.approx(kl("new", product))
    # A release recorded Eq. 5 under the plain name, and did not record what that name stood for.
    evaluate(f"--policy={product}:knorm", "--budget=20", "--samples=1")
    for path in Path("run").rglob("*.json"):
        stored = re.sub(r'"graphkv": ".*",', "", path.read_text())
        path.write_text(stored.replace(product, plain))
    for samples in "24":
        assert evaluate(f"--policy={plain}:knorm", "--budget=20", f"--samples={samples}")[0] == 0
    assert kl("run", plain) == pytest.approx(kl("new", product), abs=1e-4)
    assert "graphkv means graphkv(combine=product)" in command("report", "run")[1]
    assert "graphkv means" not in command("report", "new")[1]


def test_scores_of_the_released_metric_are_shown_but_not_added_to(
    evaluate, command, run_in_format_1
):
    record = json.loads(run_in_format_1.read_text())
    record["outcomes"]["full"] |= {"output": "A++", "score": 1.0}  # The right answer is "a".
    run_in_format_1.write_text(json.dumps(record))
    assert "100.0 (" in command("report", "run")[1]
    assert "whose metric contains gave mine.csv, line 2 a score" in evaluate("--budget=64")[2]
    assert records() == [record]


def test_tune_takes_up_a_run_in_format_1(command, saved_model, jobs, run_in_format_1):
    tune = "tune", "mine.csv", "--model", saved_model, "--output=run", "--samples=1", "--json"
    tune += "--policy=knorm", "--budget=10"
    assert "Choose another --output" in command(*tune)[2]  # Its answers had another length.
    (found,) = json.loads(command(*tune, "--max-new-tokens=3")[1])["budgets"]
    assert (found["cut_short"], found["same_next_token"], jobs) == (1, 1 / 3, [])


@pytest.mark.parametrize("edited", ["my_scorer.py", "my_weight.py"])
def test_a_run_refuses_a_scorer_that_was_edited(evaluate, jobs, edited):
    Path("my_weight.py").write_text("POWER = 1\n")
    Path("my_scorer.py").write_text(
        "from my_weight import POWER\ndef norm(layer): return layer.values.norm(dim=-1) ** POWER\n"
    )

    def run():
        for module in ("my_scorer", "my_weight"):
            sys.modules.pop(module, None)
        return evaluate(
            "--policy=knorm,ada(floor=0.5):my_scorer:norm", "--budget=10", "--samples=1"
        )

    assert (run()[0], run()[0], len(jobs)) == (0, 0, 1)
    Path(edited).write_text(Path(edited).read_text() + "POWER = -1\n")
    assert "my_scorer:norm@10 with a scorer whose code has since changed" in run()[2]
    manifest = json.loads(Path("run/run.json").read_text())
    for setting in manifest["settings"].values():
        del setting["scorer_source"]  # The release did not record it.
    Path("run/run.json").write_text(json.dumps(manifest))
    assert "my_scorer:norm@10 with a scorer whose code was not recorded" in run()[2]


def test_each_document_of_a_table_is_prefilled_once(evaluate, jobs, monkeypatch):
    for name in "ab":
        Path(f"{name}.txt").write_text(f"The key to shed {name} is under the pot. " * 4)
    rows = [{"context": f"{name}.txt", "question": f"What is {n}?"} for n in "12" for name in "ab"]
    write_lines("rows.jsonl", rows)
    lengths, options = [], ("--policy=h2o(window=4),expected-attention,auto", "--budget=48")

    def noting(self, real=Prefill.run_partial):
        lengths.append(len(self.job.prompt.ids) - (self.job.start.length if self.job.start else 0))
        return real(self)

    monkeypatch.setattr(Prefill, "run_partial", noting)
    assert evaluate(*options, tasks=["rows.jsonl"])[0] == 0
    assert len(jobs) == 4
    assert [length > 100 for length in lengths] == [True, False, False] * 2
    for samples in "1234":  # Each command adds one row, and prefills its document for it.
        evaluate(*options, "--output=apart", f"--samples={samples}", tasks=["rows.jsonl"])
    assert_same_records(records(), records("apart"))


def test_evals_advice_on_a_prompt_past_the_context_works(evaluate):
    write_lines("long.jsonl", [{"context": "a" * 1100, "question": "Why?"}])
    assert "add --renumber" in evaluate(tasks=["long.jsonl"])[2]
    assert evaluate("--renumber", "--policy=knorm", "--budget=64", tasks=["long.jsonl"])[0] == 0
    assert "output" in list(records()[0]["outcomes"].values())[1]


@pytest.fixture
def preset(evaluate, jobs):
    row = {"question": "Sky?", "choices": {"text": ["a", "b"], "label": "AB"}, "answerKey": "B"}
    write_lines("data/arc_challenge.jsonl", [row])
    write_lines(
        "data/corpus/c.jsonl", [{"text": f"{n} and then some more words"} for n in range(9)]
    )
    return lambda name, *more: evaluate(
        f"--preset={name}", "--data=data", "--small", *more, tasks=()
    )


def gate_descriptions():
    return {path.stem: file.load(path).description for path in Path("run/gates").iterdir()}


def test_a_preset_that_sweeps_tau_trains_a_gate_for_each(preset):
    options = "partrep-figure-6", "--repeat=partrep(gate=for-tau,tau=0.1|0.5)"
    status, _, err = preset(*options, "--gate-tokens=100")
    assert status == 0, err
    trained = {
        n: (gate["tau"], gate["training"]["tokens"]) for n, gate in gate_descriptions().items()
    }
    assert trained == {"for-tau-0.1": (0.1, 100), "for-tau-0.5": (0.5, 100)}
    settings = json.loads(Path("run/run.json").read_text())["settings"].values()
    checksums = [file.load(f"run/gates/{name}.safetensors").checksum for name in sorted(trained)]
    assert [setting["gate"] for setting in settings] == [None, *checksums]
    assert "not trained with --gate-tokens 200" in preset(*options, "--gate-tokens=200")[2]


def test_a_preset_takes_a_shipped_gate_that_fits(preset, model, tokenizer, monkeypatch):
    shipped = random_gate(Path("shipped/tiny.safetensors"), model, tokenizer)
    monkeypatch.setattr(file, "SHIPPED", shipped.parent)
    status, out, err = preset("partrep-table-5")
    assert status == 0, err
    assert Path("run/gates/paper.safetensors").read_bytes() == shipped.read_bytes()
    assert all(part in out for part in ("\nnone ", "Log-prob against none", "Gate's MFLOPs"))
    assert "not trained with" in preset("partrep-table-5", "--gate-tokens=3000000")[2]
    assert "Training the gate" in preset("partrep-table-5", "--gate-tokens=100", "--output=own")[2]


def test_a_refinement_is_run_with_its_base_and_compared_with_it(evaluate, jobs):
    status, out, err = evaluate("--policy=graphkv(neighbours=4):knorm", "--budget=20")
    assert status == 0, err
    assert jobs[0] == ["full", "knorm@20", "graphkv(neighbours=4):knorm@20"]
    assert "Each refinement against its own base" in out
    *_, refined = csv.DictReader(Path("run/results.csv").read_text("utf-8-sig").splitlines())
    gaps = [
        row["outcomes"][jobs[0][2]]["kl"] - row["outcomes"]["knorm@20"]["kl"] for row in records()
    ]
    assert float(refined["base_kl_difference"]) == pytest.approx(sum(gaps) / 4, abs=1e-6)


def test_a_preset_trains_its_gates_and_runs(preset):
    status, out, err = preset("partrep-table-7")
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
        ("--small", "needs a --preset"),
    ],
)
def test_bad_options_get_one_line_before_the_weights_load(evaluate, option, message):
    with filelock.FileLock("busy/lock"):
        status, out, err = evaluate(option)
    assert (status, out) == (1, "")
    (line,) = err.splitlines()
    assert message in line


def test_a_later_turn_that_format_1_cut_turn_by_turn_is_not_added_to(evaluate, run_in_format_1):
    roles = ["user", "assistant", "user"]
    log = {"messages": [{"role": role, "content": "Hello there."} for role in roles]}
    Path("log.jsonl").write_text(json.dumps(log))
    assert evaluate("--budget=64", "--output=turns", tasks=["log.jsonl"])[0] == 0
    (path,) = Path("turns/records").glob("*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 1}))
    status, _, said = evaluate("--budget=48", "--output=turns", tasks=["log.jsonl"])
    assert (status, "turn by turn" in said) == (1, True), said
