"""The replacements for linear layers on a CPU, and the cache of built kernels."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoTokenizer

import kvsift
from kvsift.integrations.transformers.checkpoint import TransformersCheckpoint
from kvsift.models import tuning
from kvsift.native.build import library
from support.models import assert_equal, generate, tiny, tokens

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


class InputShapes(TorchDispatchMode):
    """Collects the shapes of the tensors that the named operators are given."""

    def __init__(self, *names):
        super().__init__()
        self.names, self.shapes = names, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in self.names:
            self.shapes.add(tuple(x.shape for x in args if isinstance(x, torch.Tensor)))
        return operator(*args, **(kwargs or {}))


def biased(family="llama", **changes):
    model = tiny(family, mlp_bias=True, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.1)
    return model


@pytest.mark.parametrize("rows", [1, 5])
def test_linear_layers_multiplied_in_blocks_equal_stock(rows, torch_backend, monkeypatch):
    monkeypatch.setattr(tuning, "slow_mkl_rows", lambda: range(1, 17))
    model, ids = biased(), torch.cat([tokens(20, seed) for seed in range(rows)])
    with kvsift.sift(model, "full") as cache, InputShapes("bmm") as products:
        logits = generate(model, ids, cache)[1]
    assert ((3, rows, 64), (3, 64, 32)) in products.shapes
    assert_equal(logits, generate(model, ids)[1])


@needs_onednn
@pytest.mark.parametrize(
    ("family", "changes", "dtype", "operators"),
    [
        ("llama", {}, torch.float32, ["_linear_pointwise"]),
        ("llama", {"hidden_act": "gelu"}, torch.float32, ["gelu"]),
        ("llama", {}, torch.bfloat16, ["addmm"]),
        ("gpt2", {}, torch.bfloat16, ["addmm"]),
    ],
)
def test_new_prompt_lengths_bring_onednn_no_new_shapes(
    family, changes, dtype, operators, monkeypatch
):
    monkeypatch.setattr(tuning, "mkl_skips_avx512", lambda: True)
    monkeypatch.setattr(tuning, "onednn_multiplies", lambda dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(tuning, "_ONEDNN_MAX_ROWS", 128)
    model = biased(family, num_hidden_layers=1, **changes).to(dtype)

    def shapes(*lengths):
        calls = InputShapes(*operators)
        for length in lengths:
            with kvsift.sift(model, "full") as cache, calls:
                logits = model(tokens(length), past_key_values=cache).logits
            tolerance = 1e-4 if dtype == torch.float32 else 0.15
            torch.testing.assert_close(logits, model(tokens(length)).logits, atol=tolerance, rtol=0)
        return calls.shapes

    first = shapes(20, 40, 100)
    assert set() < shapes(31, 47, 64, 101, 128, 150, 301, 384) <= first


@pytest.mark.download
@pytest.mark.compiles
def test_int16_errs_as_the_docs_say():
    page = (Path(__file__).parents[2] / "docs" / "command.md").read_text()
    stated = float(re.search(r"differ from float32's by under ([\d.]+)%", page)[1]) / 100
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    exact, rounded = (
        TransformersCheckpoint.open(
            name, device="cpu", dtype="float32", quantize=quantize
        ).load_module()
        for quantize in (None, "int16")
    )
    errors = []
    for text in ("The capital of France is", "<|im_start|>user\nWhy?<|im_end|>", page[:300]):
        with torch.no_grad():
            ids = tokenizer(text, return_tensors="pt").input_ids
            expected = exact(ids).logits
            errors.append((rounded(ids).logits - expected).norm() / expected.norm())
    assert stated / 4 < max(errors) < stated


def test_a_damaged_kernel_is_built_again(tmp_path, monkeypatch):
    # Stand-ins for the compiler and the loader keep this quick, and keep SIGBUS out of the tests.
    built = bytes(range(256)) * 40
    builds = []

    def compile_to(command, **_):
        builds.append(command)
        (tmp_path / command[-1]).write_bytes(built)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", compile_to)
    monkeypatch.setattr("ctypes.CDLL", lambda path: tmp_path / path)
    path = library("layers.cpp", {})
    intact = path.read_bytes()
    assert library("layers.cpp", {}) == path
    assert len(builds) == 1
    for damaged in (b"", intact[:4096], intact[:-1], intact[:99] + b"!" + intact[100:]):
        path.write_bytes(damaged)
        assert library("layers.cpp", {}).read_bytes() == intact
