"""A gate opens for its own model, from a path or the Hub, and is otherwise refused by name."""

import os
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from kvsift import KvsiftError, PartRep, Reader
from kvsift.gate import file
from kvsift.identity.model import Identity
from support.models import byte_tokenizer, sentencepiece_tokenizer, tiny
from support.repeating import random_gate


@pytest.fixture
def gate(tmp_path, model, tokenizer):
    return random_gate(tmp_path / "mine" / "gate.safetensors", model, tokenizer)


def identity(model, tokenizer):
    return Identity.of(model.config, tokenizer, model)


def tuned(model):
    table = model.get_input_embeddings().weight
    table += 0.02 * table.std() * torch.randn_like(table)
    return model


@pytest.mark.parametrize(
    ("make", "make_tokenizer", "message"),
    [
        (lambda: tiny("qwen3"), byte_tokenizer, "architecture llama, not qwen3"),
        (lambda: tiny("llama", num_hidden_layers=4), byte_tokenizer, "layers 3, not 4"),
        (lambda: tiny("llama", hidden_size=32), byte_tokenizer, "width 64, not 32"),
        (lambda: tiny("llama"), sentencepiece_tokenizer, "another tokenizer"),
        (lambda: tuned(tiny("llama")), byte_tokenizer, "other weights"),
    ],
)
def test_a_gate_for_another_model_is_refused(gate, make, make_tokenizer, message):
    with pytest.raises(KvsiftError, match=f"gate.safetensors is for llama, not .*{message}"):
        Reader(make(), make_tokenizer(), repeat=PartRep(gate=gate))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"},
    ],
)
def test_precision_a_folder_and_an_added_token_do_not_make_another_model(
    gate, saved_model, options
):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(saved_model, **options),
        byte_tokenizer(),
    )
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    reader = Reader(model, tokenizer, repeat=PartRep(gate=gate.parent))
    assert reader.ask("Some text to read", "Why?", max_new_tokens=1).repeated_tokens > 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'"layer\\": 2', b'"layer\\": 1'),
        lambda data: data.replace(b'"format\\"', b'"formal\\"'),
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    ],
)
def test_a_damaged_gate_is_refused(gate, damage):
    gate.write_bytes(damage(gate.read_bytes()))
    with pytest.raises(KvsiftError, match=r"gate\.safetensors is damaged"):
        file.load(gate)


def test_other_files_and_later_formats_are_told_apart_from_damage(gate, tmp_path):
    gate.write_bytes(gate.read_bytes().replace(b'"format\\": 1', b'"format\\": 2'))
    with pytest.raises(KvsiftError, match=r"format 2.*Upgrade"):
        file.load(gate)
    save_file({"weight": torch.ones(1)}, gate)
    with pytest.raises(KvsiftError, match="not a kvsift gate"):
        file.load(gate)
    for absent in (tmp_path, tmp_path / "absent", "mine/absent.safetensors"):
        with pytest.raises(KvsiftError, match="there is no file"):
            file.load(absent)


def test_a_gate_loads_from_the_hub(gate, tmp_path, monkeypatch):
    """Runs the real Hub client offline, on a cache that holds the repository."""
    repository, commit = tmp_path / "hub" / "models--someone--gates", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots" / commit / "small").mkdir(parents=True)
    for ref in ("main", "v1"):
        (repository / "refs" / ref).write_text(commit)
    for name in ("gate.safetensors", "small/other.safetensors"):
        shutil.copy(gate, repository / "snapshots" / commit / name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("someone/gates", "someone/gates@v1", "someone/gates/small/other.safetensors"):
        assert file.load(name).description == file.load(gate).description
    with pytest.raises(KvsiftError, match=r"someone/gates@v2, which is not a file.*offline mode"):
        file.load("someone/gates@v2")


def test_of_gates_that_were_never_compared_the_newest_that_fits_is_found(
    model, tokenizer, user_gate_folder
):
    for age, (name, owner) in enumerate([("b", tiny("qwen3")), ("c", model), ("a", model)]):
        path = random_gate(user_gate_folder / f"{name}.safetensors", owner, tokenizer)
        os.utime(path, (1000 - age, 1000 - age))
    (user_gate_folder / "broken.safetensors").write_bytes(b"?")
    with pytest.warns(UserWarning, match=r"broken\.safetensors is damaged.*skipped"):
        best = file.candidates(identity(model, tokenizer), None).best()
    assert best.source.endswith("c.safetensors")


def test_a_full_disk_leaves_the_earlier_gate(gate, model, tokenizer, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = gate.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KvsiftError, match=r"Cannot write .*gate\.safetensors: No space left"):
        random_gate(gate, model, tokenizer, seed=1)
    assert (list(gate.parent.iterdir()), gate.read_bytes()) == ([gate], before)


@pytest.mark.parametrize(
    ("size", "tokens"),
    [("2-135M-Instruct", 5e5), ("2-360M-Instruct", 5e5), ("2-1.7B-Instruct", 1e5), ("3-3B", 1.5e5)],
)
def test_the_shipped_gates_open_and_beat_their_baselines(size, tokens):
    described = file.load(file.SHIPPED / f"SmolLM{size}.safetensors").description
    figures = described["figures"]
    assert described["data"]["tokens"]["train"] >= tokens
    assert figures["recall"] > figures["frequency_table"] > figures["chance"]


@pytest.mark.parametrize(("keys", "thousands"), [(32, 544.8), (64, 549.0), (128, 557.3)])
def test_a_gates_flops_are_those_of_the_papers_table_7(keys, thousands):
    assert round(file.GateNetwork(2048, "mlp", keys).flops(tokens=10) / 10_000, 1) == thousands
