"""Each kernel against the torch backend. With no GPU, Triton's interpreter runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvsift
from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.checked import CheckedBackend
from kvsift.attention.cpp_backend import CppBackend
from kvsift.attention.trials import Trial
from kvsift.native.layers import layers
from support.models import assert_equal, generate, tokens

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
PLAIN = Trial(DEVICE, torch.float32, heads=2, group=2, key_dim=16, value_dim=16)
VARIANTS = {
    "plain": {},
    "another seed": {"seed": 100, "heads": 3, "group": 1},
    "window": {"window": 90},
    "short window": {"window": 5},
    "soft cap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "odd sizes": {"heads": 1, "group": 3, "key_dim": 24, "value_dim": 40},
    "all at once": {"window": 300, "softcap": 2.0, "sinks": True},
}
SIXTEEN_BITS = {"float16": {"dtype": torch.float16}}
if DEVICE != CPU:  # The interpreter has no bfloat16.
    SIXTEEN_BITS["llama"] = {"dtype": torch.bfloat16, "group": 4, "key_dim": 128, "value_dim": 128}
QUANTISED = {
    "8 bits": {"bits": 8},
    "8 bits, window": {"bits": 8, "window": 40},
    "4 bits": {"bits": 4},
    "4 bits, odd sizes": {"bits": 4, "key_dim": 48, "value_dim": 80, "sinks": True},
}


def each_of(variants, base=PLAIN):
    trials = [base._replace(**({"seed": at} | own)) for at, own in enumerate(variants.values())]
    return pytest.mark.parametrize("trial", trials, ids=list(variants))


def assert_agrees(trial, method, backend):
    run = getattr(trial, method)
    assert trial.agree(run(backend), run(TORCH))


@pytest.fixture
def triton_backend():
    pytest.importorskip("triton")
    from kvsift.attention.triton_backend import TritonBackend

    return TritonBackend()


@pytest.mark.gpu
@each_of(VARIANTS | SIXTEEN_BITS | QUANTISED)
def test_triton_decodes_as_torch_does(triton_backend, trial):
    assert_agrees(trial, "decode", triton_backend)


@pytest.mark.gpu
def test_a_span_of_several_tiles_decodes_as_torch_does(triton_backend, monkeypatch):
    monkeypatch.setattr("kvsift.attention.kernels.decode._MOST_SPANS", 2)
    assert_agrees(PLAIN, "decode", triton_backend)


@pytest.mark.gpu
@each_of(VARIANTS | SIXTEEN_BITS)
@pytest.mark.parametrize("method", ["prefill", "prefill_packed", "strongest_attention"])
def test_triton_prefills_and_scores_as_torch_does(triton_backend, trial, method):
    assert_agrees(trial, method, triton_backend)


@pytest.mark.gpu
@each_of({"plain": {}, "many heads": {"heads": 9, "key_dim": 24}} | SIXTEEN_BITS)
def test_triton_rotates_as_torch_does(triton_backend, trial):
    assert_agrees(trial, "rotate", triton_backend)


@pytest.mark.compiles
@each_of(VARIANTS | SIXTEEN_BITS | QUANTISED, PLAIN._replace(device=CPU))
def test_cpp_decodes_as_torch_does(trial):
    assert_agrees(trial, "decode", CppBackend())
    assert_agrees(trial, "rotate", CppBackend())


@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 99 * 1024), (90, 227 * 1024)])
def test_the_kernels_compile_for_a_gpu(capability, shared_bytes):
    """The smallest GPUs that run sm_80's code have 99 KiB of shared memory."""
    pytest.importorskip("triton")
    program = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    output = subprocess.check_output(
        [sys.executable, program, str(capability)], env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    built = [json.loads(line) for line in output.splitlines()]
    multiplying = {"_attend_to_spans", "_attend", "_score"}
    assert {own["kernel"] for own in built} == multiplying | {"_append_and_merge", "_rotate"}
    for own in built:
        assert own["capability"] == capability
        assert own["binary"] > 0
        assert own["shared"] <= shared_bytes
        if own["kernel"] in multiplying:
            assert own["wide_loads"]
            assert own["tensor_cores"]


class Wrong(AttentionBackend):
    def decode(self, query, *others):
        return super().decode(query * 1.01, *others)


class Unbuilt(AttentionBackend):
    def decode(self, *_):
        raise RuntimeError("ptxas fatal: no such target")


@pytest.mark.parametrize(("kernels", "cause"), [(Wrong(), "differs"), (Unbuilt(), "ptxas")])
def test_a_failed_kernel_gives_way_with_one_warning(kernels, cause):
    backend, trial = CheckedBackend("Triton", kernels), PLAIN._replace(device=CPU)
    with pytest.warns(UserWarning, match=cause) as caught:
        results = trial.decode(backend) + trial.prefill(backend)
    assert len(caught) == 1
    assert all(map(torch.equal, results, trial.decode(TORCH) + trial.prefill(TORCH)))


def test_a_compiler_that_fails_gives_way_with_one_warning(
    model, torch_backend, monkeypatch, tmp_path
):
    monkeypatch.setattr("kvsift.native.layers.compiler", lambda: "false")
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with (
        pytest.warns(UserWarning, match="without C.. kernels.*ended with 1") as caught,
        kvsift.sift(model) as cache,
    ):
        ours = generate(model, tokens(20), cache)[1]
    assert len(caught) == 1
    assert_equal(ours, generate(model, tokens(20))[1])


@pytest.mark.compiles
@given(st.integers(1, 16), st.integers(1, 70), st.integers(1, 4), st.booleans())
def test_the_cpp_linear_layer_equals_torchs(rows, outputs, sixteens, biased):
    torch.manual_seed(0)
    inputs, weight = torch.randn(rows, 1, 16 * sixteens), torch.randn(outputs, 16 * sixteens)
    call = inputs, weight, torch.randn(outputs) if biased else None
    assert_equal(layers().linear(*call), torch.nn.functional.linear(*call))


def test_a_sound_kernel_is_tried_once_and_leaves_the_seed_alone():
    calls = []

    class Counted(AttentionBackend):
        def rotate(self, *arguments):
            calls.append(1)
            return super().rotate(*arguments)

    backend, before = CheckedBackend("Triton", Counted()), torch.get_rng_state()
    for _ in range(3):
        PLAIN.rotate(backend)
    assert len(calls) == 2 * (1 + 3)  # A trial rotates a prompt and a step.
    assert torch.equal(before, torch.get_rng_state())
