"""Each kernel against the torch backend. With no GPU, Triton's interpreter runs them."""

import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvsift
from kvsift.attention.backend import TORCH, AttentionBackend
from kvsift.attention.checked import CheckedBackend, KernelCheck
from kvsift.attention.cpp_backend import CppBackend
from kvsift.native.layers import Layers, layers
from support.models import assert_equal, generate, tokens

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
PLAIN = KernelCheck(DEVICE, torch.float32, heads=2, group=2, key_dim=16, value_dim=16)
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="Triton is only for Linux")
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
    checks = [
        base._replace(**({"seed": seed} | changes))
        for seed, changes in enumerate(variants.values())
    ]
    return pytest.mark.parametrize("check", checks, ids=list(variants))


def assert_agrees(check, method, backend):
    run = getattr(check, method)
    expected, fell_back = run(TORCH), AssertionError("It fell back to the torch backend.")
    with mock.patch.object(AttentionBackend, method, side_effect=fell_back):
        assert check.agree(run(backend), expected)


@pytest.fixture
def triton_backend():
    if sys.platform != "linux":
        pytest.skip("Triton is only for Linux")
    from kvsift.attention.triton_backend import TritonBackend

    return TritonBackend()


@pytest.mark.gpu
@each_of(VARIANTS | SIXTEEN_BITS | QUANTISED)
def test_triton_decodes_as_torch_does(triton_backend, check):
    assert_agrees(check, "decode", triton_backend)


@pytest.mark.gpu
def test_a_span_of_several_tiles_decodes_as_torch_does(triton_backend, monkeypatch):
    monkeypatch.setattr("kvsift.attention.kernels.decode._MAX_SPANS", 2)
    assert_agrees(PLAIN, "decode", triton_backend)


@pytest.mark.gpu
@each_of(VARIANTS | SIXTEEN_BITS)
@pytest.mark.parametrize("method", ["prefill", "prefill_packed", "strongest_attention"])
def test_triton_prefills_and_scores_as_torch_does(triton_backend, check, method):
    assert_agrees(check, method, triton_backend)


@pytest.mark.gpu
@each_of({"plain": {}, "many heads": {"heads": 9, "key_dim": 24}} | SIXTEEN_BITS)
def test_triton_rotates_as_torch_does(triton_backend, check):
    assert_agrees(check, "rotate", triton_backend)


@pytest.mark.compiles
@each_of(VARIANTS | QUANTISED, PLAIN._replace(device=CPU))
def test_cpp_decodes_as_torch_does(check):
    assert_agrees(check, "decode", CppBackend())
    with mock.patch.object(Layers, "rotate", autospec=True, side_effect=Layers.rotate) as kernel:
        assert check.agree(check.rotate(CppBackend()), check.rotate(TORCH))
    assert kernel.call_count == 2  # A step's query and key. A prompt is left to torch.


@pytest.mark.compiles
@pytest.mark.parametrize("changes", [{"dtype": torch.float16}, {"key_dim": 12}])
def test_cpp_leaves_other_formats_to_torch(changes):
    check = PLAIN._replace(device=CPU, **changes)
    for method in (check.decode, check.rotate):
        assert check.agree(method(CppBackend()), method(TORCH))


@pytest.mark.compiles
def test_a_cpu_decodes_with_the_cpp_kernel(model):
    with kvsift.sift(model) as cache:
        generate(model, tokens(20), cache)  # The kernel's first use is compared with torch.
    with mock.patch.object(AttentionBackend, "decode") as in_torch, kvsift.sift(model) as cache:
        assert_equal(generate(model, tokens(20), cache)[1], generate(model, tokens(20))[1])
    in_torch.assert_not_called()


def pinned(package):
    constraints = (Path(__file__).parents[2] / "constraints.txt").read_text()
    return re.search(rf"^{package}==(\S+)$", constraints, re.MULTILINE)[1]


@only_linux
def test_the_triton_under_test_is_the_one_that_torch_pins():
    """torch's CPU build names no Triton. For a new torch, read the pin from its CUDA wheel."""
    assert (pinned("torch"), pinned("triton")) == ("2.13.0", "3.7.1")
    if metadata.version("torch").partition("+")[0] == pinned("torch"):
        assert metadata.version("triton") == pinned("triton")


@only_linux
@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 99 * 1024), (90, 227 * 1024)])
def test_the_kernels_compile_for_a_gpu_once_for_any_head_count(capability, shared_bytes):
    """The smallest GPUs that run sm_80's code have 99 KiB of shared memory."""
    program = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    output = subprocess.check_output(
        [sys.executable, program, str(capability)], env=os.environ | {"TRITON_INTERPRET": "0"}
    )
    built, again = json.loads(output).values()
    multiplying = {"_attend_to_spans", "_attend", "_score"}
    assert {report["kernel"] for report in built} == multiplying | {"_append_and_merge", "_rotate"}
    for report in built:
        assert (report["capability"], report["triton"]) == (capability, metadata.version("triton"))
        assert report["binary"] > 0
        assert report["shared"] <= shared_bytes
        if report["kernel"] in multiplying:
            assert report["wide_loads"]
            assert report["tensor_cores"]
    assert again
    assert {report["hash"] for report in again} <= {report["hash"] for report in built}


class Wrong(AttentionBackend):
    def decode(self, call):
        return super().decode(call._replace(query=call.query * 1.01))


class Unbuilt(AttentionBackend):
    def decode(self, *_):
        raise RuntimeError("ptxas fatal: no such target")


@pytest.mark.parametrize(("kernels", "cause"), [(Wrong(), "differs"), (Unbuilt(), "ptxas")])
def test_a_failed_kernel_gives_way_with_one_warning(kernels, cause):
    backend, check = CheckedBackend("Triton", kernels), PLAIN._replace(device=CPU)
    with pytest.warns(UserWarning, match=cause) as caught:
        results = check.decode(backend) + check.prefill(backend)
    assert len(caught) == 1
    assert all(map(torch.equal, results, check.decode(TORCH) + check.prefill(TORCH)))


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
    assert len(calls) == 2 * (1 + 3)  # A check rotates a prompt and a step.
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("method", ["prefill", "strongest_attention"])
def test_rows_folded_into_heads_are_checked_only_once(method):
    kernel = mock.Mock(side_effect=getattr(TORCH, method))
    backend = CheckedBackend("Triton", type("Counted", (AttentionBackend,), {method: kernel})())
    head_counts = [3, 6, 9, 24]
    for heads in head_counts:
        getattr(PLAIN._replace(device=CPU, heads=heads), method)(backend)
    assert not backend.failed
    assert [len(call.args[0]) for call in kernel.call_args_list][1:] == head_counts
