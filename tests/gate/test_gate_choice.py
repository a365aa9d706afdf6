"""A trained gate is used only if it is named, or beat the gate that it would displace."""

import json
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvsift import Document, Reader
from kvsift.gate import file, fit
from kvsift.identity.gate_search import Candidates, compared
from kvsift.identity.model import Identity
from support.evaluating import write_lines
from support.repeating import TEXT, random_gate

MODEL = Identity(name="m", architecture="llama", layers=1, width=1, tokenizer="", embeddings=None)


def gate(name, adapter=None, **beaten):
    rivals = [{"checksum": rival, "beaten": outcome} for rival, outcome in beaten.items()]
    description = {"comparison": {"adapter": adapter, "rivals": rivals}}
    return SimpleNamespace(source=name, checksum=name, model=MODEL, description=description)


@pytest.mark.parametrize(
    ("shipped", "stored", "adapter", "expected"),
    [
        (["ours"], [gate("a")], None, "ours"),
        (["ours"], [gate("a", ours=False)], None, "ours"),
        (["ours"], [gate("a", ours=True), gate("b", ours=True, a=False)], None, "a"),
        (["ours"], [gate("a", ours=True), gate("b", ours=True, a=True)], None, "b"),
        ([], [gate("b", a=True), gate("a")], None, "b"),
        ([], [gate("b", a=False), gate("a")], None, "a"),
        (["ours"], [gate("a", "lora", ours=True)], None, "ours"),
        (["ours"], [gate("a", "lora", ours=True)], "lora", "a"),
        ([], [gate("a", "lora"), gate("b")], "lora", "a"),
        ([], [gate("a"), gate("b", "lora", a=True)], None, "a"),
        ([], [gate("a", "lora")], None, "a"),
    ],
)
def test_the_choice_follows_the_comparisons(shipped, stored, adapter, expected):
    assert Candidates(MODEL, adapter, list(map(gate, shipped)), stored).best().source == expected


def test_a_lead_that_chance_could_give_is_no_win():
    rival = torch.arange(100) < 50
    outcomes = [compared(torch.arange(100) < n, gate("a"), rival)["beaten"] for n in (30, 52, 60)]
    assert outcomes == [False, False, True]


@pytest.fixture
def train(command, saved_model, monkeypatch):
    monkeypatch.setattr(fit, "BATCH_TOKENS", 128)  # So that a small corpus gives enough steps.
    draws = random.Random(0)
    texts = ("".join(draws.choices("abc ", k=300)) for _ in range(30))
    write_lines("c.jsonl", [{"text": text} for text in texts])

    def run(*options, model=saved_model):
        return command("gate", "train", "c.jsonl", "--model", model, "--device=cpu", *options)

    return run


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "SHIPPED", tmp_path / "shipped")
    return tmp_path / "shipped" / "gate.safetensors"


@pytest.fixture
def repeat(command, saved_model):
    Path("prompt.txt").write_text(TEXT)
    return lambda *options: command("repeat", "prompt.txt", "--model", saved_model, *options)[2]


def test_a_worse_gate_leaves_the_shipped_one_in_use(train, repeat, shipped, user_gate_folder):
    assert train("--layer=3", "--epochs=3", "-o", shipped)[0] == 0
    _, printed, said = train("--tokens=300", "--epochs=1")
    (worse,) = user_gate_folder.iterdir()
    assert "not shown to be better" in printed
    assert f"partrep will use {shipped}" in said
    assert f"Using the gate {shipped}. Passed over, as not shown to be better: {worse}." in repeat()
    assert f"Using the gate {worse}." in repeat("--gate", worse)


def test_a_better_gate_takes_over_but_not_in_a_saved_document(
    train, repeat, shipped, user_gate_folder, model, tokenizer
):
    random_gate(shipped, model, tokenizer, layer=1)
    document = Reader(model, tokenizer, budget=48, repeat="partrep").read(TEXT)
    document.save("doc.kvsift")
    _, printed, said = train("--layer=3", "--epochs=3", "--json")
    described, (better,) = json.loads(printed), user_gate_folder.iterdir()
    (record,) = described["comparison"]["rivals"]
    assert record["recall"] == pytest.approx(described["figures"]["recall"])
    assert "partrep will use this gate" in said, record
    assert f"Using the gate {better}." in repeat()
    loaded = Document.load("doc.kvsift", model, tokenizer, repeat="partrep")
    before, after = (doc.ask("Who?", max_new_tokens=4) for doc in (document, loaded))
    assert (after.token_ids, after.repeated_tokens) == (before.token_ids, before.repeated_tokens)


def test_hunch_keeps_its_better_gate_and_names_it(train, command, saved_model, user_gate_folder):
    assert train("--for=hunch", "--tokens=3000")[0] == 0
    (better,) = user_gate_folder.with_name("eviction-gates").iterdir()
    os.utime(better, (1000, 1000))
    assert f"hunch will use {better}" in train("--for=hunch", "--tokens=300", "--epochs=1")[2]
    Path("a.txt").write_text(TEXT)
    said = command("compress", "a.txt", "--model", saved_model, "--policy=hunch", "--budget=64")[2]
    assert said.count(f"Using the gate {better}. Passed over") == 1


def test_training_replaces_no_gate_that_the_user_did_not_mean(
    train, saved_model, user_gate_folder, monkeypatch
):
    quick = "--tokens=300", "--epochs=1"
    assert train(*quick, "-o", "out")[0] == 0
    shutil.copytree(saved_model, "other")
    assert f"is a gate for {saved_model}" in train(*quick, "-o", "out", model="other")[2]
    assert train(*quick, "-o", "out/gate.safetensors", model="other")[0] == 0
    assert file.load("out").model.name == "other"

    assert train(*quick)[0] == 0
    shutil.copy("c.jsonl", "out")
    monkeypatch.chdir("out")
    assert train(*quick)[0] == 0
    assert len(list(user_gate_folder.iterdir())) == 2
