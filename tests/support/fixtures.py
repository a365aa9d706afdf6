import io
import os
import sys
import warnings

import pytest
import torch

from kvsift import cli
from kvsift.attention.checked import backend_for
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from kvsift.native.layers import layers
from support import models
from support.evaluating import write_questions


@pytest.fixture(autouse=True)
def user_gate_folder(tmp_path, monkeypatch):
    """So that no test finds, or adds to, the gates of whoever runs it."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data" / "kvsift" / "gates"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder. Returns its status, stdout, stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")))
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvsift", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def with_model(command, saved_model, monkeypatch):
    """Runs a command on the tiny model, with `said` as its standard input."""

    def run(name, *arguments, said=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(said.encode())))
        return command(name, *arguments, "--model", saved_model, "--device=cpu")

    return run


@pytest.fixture
def no_weights(monkeypatch):
    def load(_):
        raise AssertionError("The weights were loaded.")

    monkeypatch.setattr(TransformersCheckpoint, "load_module", load)


@pytest.fixture
def model():
    return models.tiny("llama")


@pytest.fixture(scope="session")
def tokenizer():
    return models.byte_tokenizer()


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    models.tiny("llama").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def long_model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("long")
    models.tiny("llama", max_position_embeddings=8192).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def quantisable_model(tmp_path_factory, tokenizer):
    """bitsandbytes' AVX-512 kernel takes matrices only in multiples of 32 x 64."""
    folder = tmp_path_factory.mktemp("quantisable")
    models.tiny("llama", head_dim=16, intermediate_size=128).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def torch_backend(monkeypatch):
    """As on a machine with no C++ compiler."""
    monkeypatch.setattr("kvsift.native.layers.compiler", lambda: None)
    layers.cache_clear()
    backend_for.cache_clear()
    yield
    layers.cache_clear()
    backend_for.cache_clear()


@pytest.fixture
def traced_only(monkeypatch, torch_backend):
    """torch.compile traces each layer and runs it as it is, which spares a compiler's seconds."""
    torch._dynamo.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph)
    yield
    torch._dynamo.reset()


@pytest.fixture
def evaluate(command, saved_model):
    """Runs `kvsift eval` on a small CSV, into the folder `run`."""
    write_questions()

    def run(*options, tasks=("mine.csv",)):
        usual = ["--model", saved_model, "--device=cpu", "--max-new-tokens=3", "--output=run"]
        return command("eval", *tasks, *usual, *options)

    return run
