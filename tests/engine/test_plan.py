"""Predicted memory against the tensors really held, and `ask` acting on the prediction."""

import json
from pathlib import Path

import pytest
import torch

import kvsift
from kvsift.cli import checks
from kvsift.evaluate.timing import peak_bytes
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.models import free_memory
from kvsift.paged.memory_plan import Sizes
from support.models import tiny

CPU = torch.device("cpu")
# In a real model's proportions, where activations and not the scorer's blocks make the peak.
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "head_dim": 64}


@pytest.mark.parametrize(
    ("policy", "mode", "dtype"),
    [
        ("full", {}, torch.float32),
        ("graphkv:snapkv", {}, torch.float32),
        ("h2o", {}, torch.float32),
        ("kvzip", {}, torch.float32),
        ("snapkv", {}, torch.bfloat16),
        ("snapkv", {"chunk": 128}, torch.float32),
        ("global:snapkv", {"chunk": 128, "cache_bits": 8}, torch.float32),
    ],
    ids=str,
)
def test_the_prediction_is_within_a_fifth_of_the_peak(tokenizer, policy, mode, dtype):
    model = tiny("llama", max_position_embeddings=2048, **SHAPE).to(dtype)
    reader, answers = kvsift.Reader(model, tokenizer, policy, budget=128, **mode), []
    peak = peak_bytes(CPU, lambda: answers.append(reader.ask("x" * 600, "Why?", max_new_tokens=2)))
    sizes, asked = Sizes.of(model.config, dtype, CPU), Policy.of(policy, 128, Mode(**mode))
    predicted = sizes.footprint(asked, answers[0].prompt_tokens, 2)
    assert predicted.peak == pytest.approx(peak, rel=0.2)
    assert predicted.cache == pytest.approx(answers[0].cache_bytes, rel=0.04)


def test_plan_needs_no_weights(command, saved_model, model, no_weights):
    options = "plan", "--model", saved_model, "--device=cpu", "--budget=64"
    status, out, err = command(*options, "--tokens=1000", "--json")
    assert status == 0, err
    figures = json.loads(out)
    assert figures["weights"] == sum(weight.nbytes for weight in model.parameters())
    assert figures["chunked"]["peak"] < figures["asked"]["peak"]
    assert figures["full"]["cache"] / figures["asked"]["cache"] == pytest.approx(1000 / 64)
    assert "--chunk 512" in command(*options, "--tokens=1000")[1]
    assert "past the model's context" in command(*options, "--tokens=9000")[2]
    assert command(*options, "--tokens=9000", "--renumber")[0] == 0
    assert "--tokens must be" in command(*options, "--tokens=0")[2]


@pytest.mark.parametrize(("free", "chunks"), [(10**9, False), (10**6, True), (None, False)])
def test_ask_chunks_by_itself_only_when_the_prompt_would_not_fit(
    command, saved_model, monkeypatch, free, chunks
):
    Path("doc.txt").write_text("Sphinx of black quartz, judge my vow.\n" * 24)
    monkeypatch.setattr(checks, "free_bytes", lambda _: free)
    options = "ask", "doc.txt", "Who?", "--model", saved_model, "--budget=40", "--max-new-tokens=9"
    _, out, err = command(*options)
    assert ("Reading it in chunks of 512" in err) == chunks
    assert (out == command(*options, "--chunk=512")[1]) == chunks


def test_a_model_that_cannot_be_chunked_is_still_tried_whole(command, tokenizer, monkeypatch):
    tiny("bloom").save_pretrained("bloom")
    tokenizer.save_pretrained("bloom")
    Path("doc.txt").write_text("Sphinx of black quartz, judge my vow.\n" * 24)
    monkeypatch.setattr(checks, "free_bytes", lambda _: 1)
    status, _, err = command(
        "ask", "doc.txt", "Who?", "--model=bloom", "--policy=full", "--max-new-tokens=1"
    )
    assert (status, "chunks" in err) == (0, False), err


@pytest.mark.parametrize(("limit", "free"), [("max", 8 * 1024), ("5000", 4000), (None, 8 * 1024)])
def test_a_containers_limit_counts(tmp_path, monkeypatch, limit, free):
    (tmp_path / "meminfo").write_text("MemFree: 1 kB\nMemAvailable:     8 kB\n")
    (tmp_path / "memory.stat").write_text("inactive_anon 7\nanon 1000\n")
    if limit:
        (tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(free_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(free_memory, "_CGROUP", tmp_path)
    assert free_memory.free_bytes(CPU) == free
