"""The compiled step. One tiny model's graphs are shared by most of these."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import kvsift
from kvsift.native.tape import Tape
from kvsift.paged import compiled_layers
from support.models import FAMILIES, assert_equal, generate, padded, tiny, tokens
from support.watch import fingerprint


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def both_ways(model, inputs, policy="graphkv:snapkv(window=4)", budget=16, by="tape", **options):
    """Compares compiled with uncompiled, and checks that every compiled step ran `by` that path."""
    results = []
    for compile in (False, True):
        with (
            spy_on(Tape, "replay") as replays,
            spy_on(compiled_layers.CompiledLayers, "for_rows") as layer_steps,
            kvsift.sift(model, policy, budget=budget, compile=compile) as cache,
        ):
            results.append(generate(model, inputs, cache, **options))
        assert cache.stats().compiled == compile
    used, unused = (replays, layer_steps) if by == "tape" else (layer_steps, replays)
    assert used.call_count >= results[1][1].shape[1] - 1
    assert not unused.called
    assert torch.equal(results[0][0], results[1][0])
    assert_equal(results[0][1], results[1][1])
    return cache.stats()


@pytest.mark.compiles
@pytest.mark.parametrize("by", ["tape", "inductor"])
def test_compiled_gives_the_uncompiled_tokens(by, request):
    if by == "inductor":
        request.getfixturevalue("torch_backend")
    model = tiny("gemma2")
    before = fingerprint(model)
    both_ways(model, tokens(64), by=by, new=140)
    assert fingerprint(model) == before


@pytest.mark.compiles
def test_rows_of_unequal_length(model):
    both_ways(model, padded([tokens(5), tokens(200, 1)]), "cake", 0.5, new=140)


@pytest.mark.compiles
def test_beams(model):
    both_ways(model, tokens(40), num_beams=2, new=40)


@pytest.mark.compiles
def test_other_lengths_budgets_and_policies_do_not_compile_again(model):
    torch._dynamo.reset()
    assert both_ways(model, tokens(64)).warmup_s > 0
    for index, length in enumerate(range(1, 400, 20)):
        policy, budget = [("pyramidkv", 0.4), ("cake", 40), ("full", 1)][index % 3]
        assert both_ways(model, tokens(length), policy, budget).warmup_s == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_traces_whole(family, traced_only):
    both_ways(tiny(family), tokens(64), by="inductor")


def test_an_adapter_traces_whole(model, traced_only):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False)).eval()
    both_ways(adapted, tokens(64), by="inductor")


def test_after_the_first_step_the_graphs_are_called_directly(model, traced_only, monkeypatch):
    guarded, compiled = [], compiled_layers._compiled
    monkeypatch.setattr(compiled_layers, "_compiled", lambda: guarded.append(1) or compiled())
    both_ways(model, tokens(64), by="inductor", new=140)
    assert len(guarded) == 3


def test_the_reader_reports_warm_up_apart(model, tokenizer, traced_only):
    reader = kvsift.Reader(model, tokenizer, "snapkv", budget=40, compile=True)
    first, second = (reader.ask("word " * 30, "Why?", max_new_tokens=8) for _ in range(2))
    assert first.compiled
    assert first.warmup_s > 0 == second.warmup_s == reader.warm_up()
    uncompiled = kvsift.Reader(model, tokenizer, "snapkv", budget=40)
    plain = uncompiled.ask("word " * 30, "Why?", max_new_tokens=8)
    assert first.token_ids == second.token_ids == plain.token_ids


def test_after_warming_up_no_prompt_compiles(model, tokenizer, traced_only):
    reader = kvsift.Reader(model, tokenizer, budget=100, compile=True)
    uncompiled = kvsift.Reader(model, tokenizer, budget=100)
    assert reader.warm_up() > 0
    for text in ("Short.", " ".join(map(str, range(200)))):
        answer, plain = (r.ask(text, "Why?", max_new_tokens=8) for r in (reader, uncompiled))
        assert answer.compiled
        assert answer.warmup_s == 0
        assert answer.token_ids == plain.token_ids


def test_without_a_cpp_compiler_it_says_so_and_answers(saved_model, tmp_path):
    missing = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "kvsift", "ask", "-", "Why?", "--model", saved_model]
    done = subprocess.run(
        [*command, "--compile", "--json", "--max-new-tokens=5"],
        input="Some text.",
        env=os.environ | missing,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "decodes uncompiled: No working C++ compiler" in done.stderr
    assert json.loads(done.stdout).items() >= {"compiled": False, "new_tokens": 5}.items()
