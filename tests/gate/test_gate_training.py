import json
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import filelock
import pytest
import torch

from kvsift.gate import collect, file, fit, shards
from kvsift.gate.corpus import Corpus
from kvsift.gate.recall import Recall, by_gate, by_rarity, chance
from kvsift.gate.recipe import KINDS, Recipe, checked_layers
from kvsift.gate.shards import write_tensors
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.text.prompts import Prompts
from kvsift.workers.local import Loaded, ThisProcess
from support.models import tiny
from support.repeating import tokens_through
from support.watch import Operations

CPU = torch.device("cpu")


def quietly(*_):
    pass


def write_corpus(path, count=24, length=300):
    draws = random.Random(0)
    texts = ["".join(draws.choices("aaaabbc dEf", k=length)) + f"{n}" for n in range(count)]
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return texts


def labelled(tmp_path, tokenizer, recipe, **corpus):
    write_corpus(tmp_path / "c.jsonl", **corpus)
    source = Corpus(sources=[str(tmp_path / "c.jsonl")])
    found = shards.split_corpus(source, tokenizer, 1024, recipe, tmp_path)
    return [[replace(shard, model="m") for shard in split.shards] for split in found.values()]


def with_a_signal(shards):
    """Makes states in which one small dimension predicts the loss, and another is huge."""
    torch.manual_seed(0)
    for shard in shards:
        states = torch.randn(shard.tokens, 8)
        write_tensors(shard.path("losses"), {"losses": states[:, 0].clone()})
        write_tensors(shard.path(1), {"states": (states * 4 ** torch.arange(8.0)).bfloat16()})


@pytest.fixture
def train(command, saved_model):
    write_corpus("corpus.jsonl")

    def run(*options, corpus="corpus.jsonl"):
        usual = ["--model", saved_model, "--epochs=3", "--device=cpu"]
        return command("gate", "train", corpus, *usual, *options)

    return run


def test_no_document_is_in_two_splits(tmp_path, tokenizer):
    texts = write_corpus(tmp_path / "c.jsonl", length=3000)
    twice = Corpus(sources=[str(tmp_path / "c.jsonl")] * 2)
    found = shards.split_corpus(twice, tokenizer, 512, Recipe(), tmp_path)
    owners = []
    for split in found.values():
        sequences = [ids for shard in split.shards for ids in shard.sequences()]
        assert all(10 <= len(ids) <= 512 for ids in sequences)
        assert split.tokens == sum(len(ids) - 1 for ids in sequences)
        long = [tokenizer.decode(ids) for ids in sequences if len(ids) > 30]
        owners.append({n for n, text in enumerate(texts) if any(part in text for part in long)})
    assert [len(ids) for ids in owners] == [20, 2, 2] == [s.documents for s in found.values()]
    assert len(set.union(*owners)) == 24


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_a_label_is_a_top_loss_of_its_sequence_beside_that_tokens_state(
    tmp_path, tokenizer, family
):
    model, (shard,) = tiny(family), labelled(tmp_path, tokenizer, Recipe(tokens=900))[0]
    collect.collect(
        ThisProcess(lambda: Loaded(TransformersModel(model, Prompts(tokenizer)))),
        [shard],
        [2],
        64,
        quietly,
    )
    states, labels = [], []
    for ids in map(torch.tensor, shard.sequences()):
        output = model(ids[None], output_hidden_states=True)
        losses = [-output.logits[0, t - 1].log_softmax(0)[ids[t]] for t in range(1, len(ids))]
        least = sorted(losses)[-max(1, len(losses) * 15 // 100)]
        labels += [bool(loss >= least) for loss in losses]
        states.append(output.hidden_states[2][0, 1:])
    assert shard.labels(0.15).tolist() == labels
    torch.testing.assert_close(shard.states(2).float(), torch.cat(states), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_learns_what_there_is_to_learn(tmp_path, tokenizer, kind, monkeypatch):
    monkeypatch.setattr(fit, "BATCH_TOKENS", 64)
    recipe = Recipe(kind=kind, epochs=6)
    train, validation, test = labelled(tmp_path, tokenizer, recipe)
    with_a_signal(train + validation + test)
    network = fit.Fit(train, validation, 1, recipe, CPU).run("", quietly)
    recall = Recall(test, by_gate(network, 1), 0.15)
    assert recall.interval()[1] >= recall.value >= recall.interval()[0] > 0.8
    assert Recall(test, by_rarity(train), 0.15).value < 0.3
    assert chance(test, 0.15) == pytest.approx(0.15, abs=0.005)


def test_the_frequency_table_picks_the_rarest(tmp_path, tokenizer):
    train, _, (test,) = labelled(tmp_path, tokenizer, Recipe())
    ids = torch.cat([torch.tensor(ids[1:]) for ids in test.sequences()])
    scores, (a, b, c) = by_rarity(train)(test), tokenizer.encode("abc")
    assert scores[ids == a].max() < scores[ids == b].max() < scores[ids == c].max()


def test_training_stops_five_epochs_past_its_best_and_keeps_that_one(
    tmp_path, tokenizer, monkeypatch
):
    train, validation, _ = labelled(tmp_path, tokenizer, Recipe())
    with_a_signal(train + validation)
    losses, keys = iter([3, 2, 2.5, 1, 4, 4, 4, 4, 4, 0]), []

    def scripted(self):
        keys.append(self._network.keys.detach().clone())
        return next(losses)

    monkeypatch.setattr(fit.Fit, "_validation_loss", scripted)
    network = fit.Fit(train, validation, 1, Recipe(), CPU).run("", quietly)
    assert len(keys) == 9
    assert torch.equal(network.keys, keys[3])


def test_an_epoch_sees_each_token_once_in_memory_that_does_not_grow(
    tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 256)
    monkeypatch.setattr(fit, "BATCH_TOKENS", 16)
    largest = []
    for count in (24, 120):
        train, validation, _ = labelled(tmp_path, tokenizer, Recipe(), count=count)
        with_a_signal(train + validation)
        fitting = fit.Fit(train, validation, 1, Recipe(), CPU)
        with Operations() as operations:
            batches = [states for states, *_ in fitting._by_token(train, torch.Generator())]
        largest.append(operations.largest)
        everything = torch.cat([shard.states(1) for shard in train])
        assert torch.equal(torch.cat(batches).sort(dim=0)[0], everything.sort(dim=0)[0])
    assert largest[1] < 1.5 * largest[0]


def test_the_default_layer_is_the_middle_one_that_sees_everything():
    assert checked_layers([], ["full_attention"] * 36) == [18]
    mixed = (["sliding_attention"] * 4 + ["full_attention"]) * 3
    assert checked_layers([], mixed) == [5]


def test_a_trained_gate_is_reported_and_then_found_unasked(
    train, command, saved_model, user_gate_folder
):
    status, out, err = train()
    assert status == 0, err
    assert "Labelling tokens" in err
    assert all(word in out for word in ("gate  ", "frequency table", "chance", "held-out"))
    (gate,) = user_gate_folder.iterdir()
    assert command("gate", "show", gate)[1] == out
    assert not list(Path("cache/kvsift/training").iterdir())
    Path("prompt.txt").write_text("aaab dEf bbc aa")
    unasked = command("repeat", "prompt.txt", "--model", saved_model)
    assert unasked == command("repeat", "prompt.txt", "--model", saved_model, "--gate", gate)
    assert f"Using the gate {gate}." in unasked[2]


def test_a_sweep_keeps_the_best_by_validation_and_a_work_folder_is_reused(train, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 512)
    described = json.loads(train("--layer=1,3", "--curve", "--work=w", "-o", "out", "--json")[1])
    assert described == file.load("out").description
    *curve, one, three = described["figures"]["fits"]
    assert (one["layer"], three["layer"]) == (1, 3)
    assert described["layer"] == max(one, three, key=lambda f: f["validation_recall"])["layer"]
    assert 0 < curve[0]["tokens"] < curve[1]["tokens"] < curve[2]["tokens"] < one["tokens"]
    assert described["data"]["sources"] == ["corpus.jsonl"]
    monkeypatch.setattr(collect, "label", None)
    variant = "--layer=3", "--kind=linear", "--keys=32", "--tau=0.3", "--work=w", "--output=out"
    assert train(*variant)[0] == 0
    assert file.load("out").network.keys.shape == (32, 64)


def test_shards_of_another_model_or_cut_short_are_not_trusted(tmp_path, tokenizer, model, train):
    (shard,) = labelled(tmp_path, tokenizer, Recipe(tokens=900))[0]
    collect.collect(
        ThisProcess(lambda: Loaded(TransformersModel(model, Prompts(tokenizer)))),
        [shard],
        [2],
        64,
        quietly,
    )
    whole = shard.path(2).read_bytes()
    shard.path(2).write_bytes(whole[:-9])
    with tokens_through(model.lm_head) as losses_again:
        collect.collect(
            ThisProcess(lambda: Loaded(TransformersModel(model, Prompts(tokenizer)))),
            [shard],
            [2],
            64,
            quietly,
        )
    assert (shard.path(2).read_bytes(), losses_again) == (whole, [])
    for dtype in ("float32", "bfloat16"):
        train("--work=w", "--tokens=900", f"--dtype={dtype}")
    assert len(list(Path("w").glob("*.losses.*"))) == 2 * len(list(Path("w").glob("*.ids.*")))


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_killed_twice_it_ends_with_the_same_gate(train, saved_model, monkeypatch):
    write_corpus("corpus.jsonl", count=30, length=1000)
    options = ["--epochs=12", "--work=w", "--output=resumed"]
    arguments = ["gate", "train", "corpus.jsonl", "--model", saved_model, "--device=cpu", *options]
    for awaited in ("*.losses.safetensors", "*.fit.safetensors"):
        process = subprocess.Popen([sys.executable, "-m", "kvsift", *arguments], env=os.environ)
        while not list(Path("w").glob(awaited)) and process.poll() is None:
            time.sleep(0.02)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    epochs, run_epoch = [], fit.Fit._epoch
    with monkeypatch.context() as patch:
        patch.setattr(collect, "label", None)
        patch.setattr(fit.Fit, "_epoch", lambda self, n: epochs.append(n) or run_epoch(self, n))
        assert train(*options)[0] == 0
    assert epochs[0] > 0
    assert train("--epochs=12", "--output=straight")[0] == 0
    resumed, straight = (file.load(name).network.state_dict() for name in ("resumed", "straight"))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_one_document_is_cut_into_sections_and_says_so(train):
    Path("book.txt").write_text("\n".join(write_corpus("unused.jsonl")))
    status, _, err = train(corpus="book.txt")
    assert status == 0
    assert "fewer than three documents" in err


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("options", "corpus", "message"),
    [
        ([], "", "is empty"),
        ([], '{"text": " "}\n', "is empty"),
        ([], '{"text": "a"}\n' * 9, "too small"),
        ([], '{"text": "long enough to be kept"}\n' * 9 + "{", "line 10 is not JSON"),
        (["--tau=0"], None, "tau must be"),
        (["--tau=1.5"], None, "tau must be"),
        (["--tau=1"], None, "nothing to learn"),
        (["--layer=4"], None, "no layer 4: its layers are 1 to 3"),
        (["--layer=1,0"], None, "no layer 0"),
        (["--layer=mid"], None, "not a number"),
        (["--kind=MLP"], None, "Did you mean 'mlp'"),
        (["--output=corpus.jsonl"], None, "Cannot make the folder"),
        (["--output=weights.safetensors"], None, "exists and is not a gate"),
        (["--work=busy"], None, "Another training"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(train, options, corpus, message):
    if corpus is not None:
        Path("corpus.jsonl").write_text(corpus)
    Path("weights.safetensors").write_text("precious")
    with filelock.FileLock("busy/lock"):
        status, out, err = train(*options)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_too_little_disk_is_refused_before_labelling(train, monkeypatch):
    usage = collect.shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(collect.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(collect, "label", None)
    assert "GB free" in train()[2]
