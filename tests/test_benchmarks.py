"""The benchmark's machinery. Nothing here asserts a speed."""

import dataclasses
import json
import sys

import pytest
import torch

from benchmarks import __main__ as runner
from benchmarks import heads, meters, plan, repeat, rivals, saved, shapes, store, sweep
from benchmarks.gpu import __main__ as gpu
from benchmarks.gpu.bench import Bench
from benchmarks.report import report
from kvsift.evaluate.example import Example
from kvsift.text.prompts import Prompts
from support.models import COMMON, byte_tokenizer, tiny
from support.repeating import random_gate

SUITE = plan.Suite([plan.Case(name, 8000) for name in ("stock", "auto", "baseline-auto")], 3)
linux = pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")


def test_ratios_are_paired_by_round():
    speeds = {"auto": [10, 30, 20], "stock": [10, 10, 20], "baseline-auto": [5, 10, 10]}
    records = [
        {
            "job": dataclasses.asdict(job),
            "figures": {"tokens_per_s": speeds[job.contender][job.round]},
        }
        for jobs in runner.rounds_of(SUITE, with_baseline=True)
        for job in jobs
    ]
    page = report(records)
    assert "`auto` | stock, full cache | 1.00 (1.00 to 3.00)" in page
    assert "`auto` | the baseline's `auto` | 2.00 (2.00 to 3.00)" in page


def test_an_interrupted_run_repeats_only_its_unfinished_round(tmp_path, monkeypatch):
    ran, output = [], tmp_path / "records.json"

    def run_job(job, *_):
        ran.append(job)
        if len(ran) == 4:
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr(runner, "run_job", run_job)
    monkeypatch.setitem(runner.SUITES, "cpu", SUITE)
    monkeypatch.setattr(sys, "argv", ["", "--kvpress-python=python", f"--output={output}"])
    with pytest.raises(KeyboardInterrupt):
        runner.main()
    runner.main()
    planned = [job for jobs in runner.rounds_of(SUITE, with_baseline=False) for job in jobs]
    assert ran == planned[:4] + planned[2:]
    assert [plan.Job(**r["job"]) for r in json.loads(output.read_text())["records"]] == planned


@linux
def test_the_memory_gauge_sees_a_peak_that_has_passed():
    gauge = meters.PeakMemory(torch.device("cpu"))
    torch.ones(100 * 2**20, dtype=torch.uint8)
    assert gauge.mib() == pytest.approx(100, abs=10)


@linux
@torch.no_grad()
def test_the_gpu_benchmark_runs_at_a_small_size():
    bench = Bench("cpu", COMMON | {"num_hidden_layers": 1, "max_position_embeddings": 4096}, 64)
    parts = [part for part in gpu.PARTS if "varlen" not in part and "compiled" not in part]
    records = [{"part": part, "figures": gpu.measure(bench, part, 60)} for part in parts]
    assert all(record["figures"]["ratio"] > 0 for record in records)
    assert f"| {parts[0]} | {records[0]['figures']['ratio']:.2f} |" in gpu.report(records)
    assert gpu.measure(bench, parts[2], seconds=0.01) == {"failure": "_TimeUp"}


def test_the_repetition_benchmark_counts_more_for_more_reading(tokenizer, user_gate_folder):
    model = tiny("llama")
    random_gate(user_gate_folder / "gate.safetensors", model, tokenizer)
    records = repeat.measure(model, tokenizer, tokens=200, rounds=2)
    none, gate, surprisal, full = records[:4]
    assert [record["method"] for record in records[4:]] == list(repeat.METHODS[::-1])
    assert none["flops"] < gate["flops"] < full["flops"] > surprisal["flops"] > none["flops"]
    assert f"| {gate['kept_tokens'] / full['kept_tokens']:.3f} |" in repeat.report(records)


def test_the_sweep_benchmark_has_twelve_settings_beside_the_full_cache(model):
    assert [len(settings) for settings in sweep.SWEEPS.values()] == [13, 13]
    records = sweep.measure(model, byte_tokenizer(), tokens=300, rounds=1)
    alone, swept, _ = (record["seconds"] for record in records)
    assert f"| {swept / alone:.2f} |" in sweep.report(records)


def test_unequal_heads_are_timed_at_the_same_bytes(model, tokenizer):
    records = heads.measure(model, tokenizer, tokens=700, rounds=1, compiled=False)
    assert {record["kept_tokens"] for record in records} == {512}
    assert f"| {records[2]['tokens_per_s'] / records[0]['tokens_per_s']:.2f} |" in heads.report(
        records
    )


def test_a_saved_document_is_timed_from_its_file(model, tokenizer):
    _, read, load = records = saved.measure(model, tokenizer, tokens=700, rounds=1)
    assert f"| {read['seconds'] / load['seconds']:.0f} |" in saved.report(records)


def test_shapes_counts_only_the_cases_that_the_full_cache_gets_right(evaluate, tmp_path):
    assert evaluate("--budget=40", "--samples=2")[0] == 0
    for path, full in zip(sorted(tmp_path.glob("run/records/*/*.json")), (1, 0), strict=True):
        outcomes = {"full": {"score": full}, "auto@40": {"score": 1}}
        path.write_text(json.dumps(json.loads(path.read_text()) | {"outcomes": outcomes}))
    assert shapes.report(tmp_path / "run").endswith("| All | 2 | 1 | 1 |")


def test_kvpress_gets_the_same_tokens_and_with_the_question_in_view_the_same_bytes(tokenizer):
    prompts = Prompts(tokenizer)
    example = Example(context="Some text. " * 20, question="Why?", prefix="As", answers=("a",))
    turn, full = example.turn(prompts), {"kept_tokens": 200, "cache_bytes": 2000}
    full |= {"prompt_tokens": len(turn.encode(turn.text)), "prefill_flops": 1}
    for before, ending, size in [(False, "Why?", 640), (True, "text. ", 830)]:
        job = rivals.job_of(example, prompts, 64, before) | {"press": "kvzip"}
        assert job["context"] + job["rest"] == turn.encode(turn.text)
        assert prompts.decode(job["context"]).endswith(ending)
        outcome = rivals.outcome_of(job, {"output": "a"}, example, full)
        assert (outcome["score"], outcome["cache_bytes"]) == (1, size)


@linux
def test_the_stores_benchmark_runs_at_a_small_size(long_model, tmp_path):
    run = store.Round(str(long_model), 0, str(tmp_path), tokens=700)
    figures = run.prefills() | run.restarted() | run.cold() | run.checking(tokens=24)
    figures |= run.look_up(segments=3) | {"recall_bytes": 1, "exact_bytes": 1}
    assert figures["exact_equal"] == figures["exact_tokens"] == 24
    record = {"engine": "paged", "round": 0} | figures
    assert f"| {figures['recalled_s'] / figures['fresh_s']:.3f} |" in store.report([record])
