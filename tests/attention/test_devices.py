"""What goes wrong only in 16 bits, or only in some GPUs' fused kernels."""

import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvsift
from kvsift.attention import torch_prefill
from kvsift.attention.backend import TORCH
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.models.fused import fused_ropes
from kvsift.models.running import Patches
from support.models import FAMILIES, assert_equal, generate, padded, tiny, tokens, using
from support.oracle import masked_logits, snapshot
from support.watch import Operations

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def biased_qwen2():
    """Trained ones have such biases, and their product is past float16's largest number."""
    model = tiny("qwen2", use_sliding_window=False, sliding_window=None, layer_types=None)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.view(-1, 8)[:, 3] = 300
            projection.weight.view(-1, 8, 64)[:, 3::4] = 0
    model.model.rotary_emb.inv_freq[3] = 1e-7
    return model


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("policy", ["trail", "global:h2o"])
def test_large_biases_leave_16_bits_as_near_float32_as_stock_is(dtype, policy):
    model, exact = biased_qwen2().to(DEVICE, dtype), biased_qwen2().to(dtype).float()
    model.set_attn_implementation("sdpa")
    batch = {name: part.to(DEVICE) for name, part in padded([tokens(150), tokens(20, 1)]).items()}
    with kvsift.sift(model, policy, budget=48) as cache:
        sequences, ours = generate(model, batch, cache, new=12)
    fed = sequences[:1, :-1].cpu()
    oracle = masked_logits(exact, fed, [snapshot(exact, cache, 150)])[:, 149:]
    stock_error = model(fed.to(DEVICE)).logits[:, 149:].cpu() - exact(fed).logits[:, 149:]
    assert ours.isfinite().all()
    assert (ours[:1].cpu() - oracle).norm() < 2 * stock_error.norm()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_masked_calls_suit_cudas_memory_efficient_kernel(family, monkeypatch):
    """It needs as many key heads as query heads, and misreads keys with a stride of 0."""
    fused, masked_calls = F.scaled_dot_product_attention, []

    def checked(query, key, value, mask=None, **options):
        assert not cuda.cudnn_sdp_enabled()
        if mask is not None:
            masked_calls.append(1)
            assert query.shape[:2] == key.shape[:2]
            assert 0 not in key.stride() + value.stride()
        return fused(query, key, value, mask, **options)

    def logits():
        with kvsift.sift(model, budget=48, chunk=65) as cache:
            return generate(model, tokens(300), cache)[1]

    model = tiny(family)
    expected = logits()
    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    monkeypatch.setattr(torch_prefill, "_fuses_on_cpu", lambda *_: False)
    assert_equal(logits(), expected)
    assert masked_calls


def prompt_of(length, device, dtype=torch.bfloat16, heads=8, group=4, dim=128):
    """Returns the arguments of a whole prompt's prefill, by default in an 8B model's shape."""
    queries = torch.randn(length, heads, group, dim, device=device, dtype=dtype).permute(1, 2, 0, 3)
    keys, values = torch.randn(2, heads, length, dim, device=device, dtype=dtype)
    positions = torch.arange(length, device=device, dtype=torch.int32).expand(heads, -1)
    return queries, DenseKV(keys, values, positions), AttentionParams(dim**-0.5)


@pytest.mark.parametrize(
    ("length", "has_flash", "user_allows", "to_cudnn"),
    [
        (40_000, True, True, True),
        (8_000, True, True, False),
        (40_000, False, True, False),
        (40_000, True, False, False),
    ],
)
def test_only_a_long_prompt_may_go_to_cudnn(length, has_flash, user_allows, to_cudnn, monkeypatch):
    calls = []

    def fused(query, key, value, enable_gqa=False, **_):
        calls.append((cuda.cudnn_sdp_enabled(), enable_gqa))
        assert not (enable_gqa and cuda.math_sdp_enabled())
        return torch.empty_like(query)

    monkeypatch.setattr(F, "scaled_dot_product_attention", fused)
    monkeypatch.setattr(torch_prefill, "_fuses_on_cpu", lambda *_: True)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda _: has_flash)
    allowed = torch_prefill._NOT_CUDNN + [SDPBackend.CUDNN_ATTENTION] * user_allows
    with sdpa_kernel(allowed):
        assert TORCH.prefill(*prompt_of(length, "meta")).shape == (length, 8, 4, 128)
    assert calls == [(to_cudnn, to_cudnn)]


@pytest.mark.gpu
def test_the_call_for_cudnn_gives_the_same_result(monkeypatch):
    prompt = prompt_of(1000, DEVICE, torch.float16, heads=2, group=3, dim=64)
    expected = TORCH.prefill(*prompt)
    monkeypatch.setattr(torch_prefill, "_WORK_WORTH_CUDNN", 0)
    if DEVICE == "cpu":
        monkeypatch.setattr(cuda, "can_use_flash_attention", lambda _: True)
    with mock.patch.object(torch_prefill, "_sdpa", side_effect=torch_prefill._sdpa) as fused:
        torch.testing.assert_close(TORCH.prefill(*prompt), expected, atol=5e-3, rtol=0)
    assert SDPBackend.CUDNN_ATTENTION in fused.call_args.args[0]


@pytest.mark.parametrize("options", [{}, {"window": 16_000}, {"softcap": 30.0}])
@pytest.mark.parametrize("scoring", [False, True])
def test_no_path_holds_a_whole_matrix_on_a_device_with_no_fused_kernel(options, scoring):
    length = 32_768
    queries, kv, params = prompt_of(length, "meta", heads=1)
    received = torch.zeros(1, length, device="meta") if scoring else None
    with Operations() as operations, mock.patch("torch.autocast"):  # Meta tensors have none.
        TORCH.prefill(queries, kv, params._replace(**options), received)
    assert operations.largest < length * length


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
def test_a_masked_call_on_a_gpu_needs_no_math_kernel(monkeypatch):
    queries, kv, params = prompt_of(1025, DEVICE, torch.float16)
    params = params._replace(window=300)
    expected = TORCH.prefill(queries, kv, params, torch.zeros(8, 1025, device=DEVICE))
    monkeypatch.setattr(torch_prefill, "_NOT_CUDNN", [SDPBackend.EFFICIENT_ATTENTION])
    torch.testing.assert_close(TORCH.prefill(queries, kv, params), expected, atol=5e-3, rtol=0)


def test_with_no_fused_kernel_for_the_dtype_attention_goes_in_blocks(monkeypatch):
    """As for bfloat16 on a T4, where torch would fall back to the whole matrix."""
    n = 3000
    model = tiny("llama", max_position_embeddings=n, num_hidden_layers=1)
    expected = model(tokens(n), logits_to_keep=1).logits
    monkeypatch.setattr(torch_prefill, "_fuses_on_cpu", lambda *_: False)
    monkeypatch.setattr(torch_prefill, "_NOT_CUDNN", [SDPBackend.MATH])
    with kvsift.sift(model) as cache, Operations() as operations:
        assert_equal(model(tokens(n), logits_to_keep=1, **using(cache)).logits, expected)
    assert operations.largest < n * n


@pytest.mark.parametrize("family", [*FAMILIES, "cohere", "glm4"])
def test_the_fused_rotation_replaces_only_its_like(family):
    model = tiny(family)
    expected, patches = model(tokens(20)).logits, list(fused_ropes(model))
    with Patches(patches), mock.patch("kvsift.models.fused.backend_for") as backend_for:
        backend_for().rotate.side_effect = TORCH.rotate
        assert torch.equal(model(tokens(20)).logits, expected)
    differs = family in ("cohere", "glm4", "gpt_oss", "gpt2")
    assert backend_for().rotate.call_count == (0 if differs else 3)


def test_a_forward_compiled_as_one_graph_works(model):
    with kvsift.sift(model, budget=48) as cache:
        expected = generate(model, tokens(100), cache)[1]
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    with kvsift.sift(model, budget=48) as cache:
        assert_equal(generate(model, tokens(100), cache)[1], expected)


def test_layers_compiled_as_one_graph_are_named_as_the_cause(model):
    model.model.compile(fullgraph=True, backend="eager")
    with pytest.raises(kvsift.KvsiftError, match=r"under torch\.compile"), kvsift.sift(model):
        pass


def test_saving_a_cache_with_torch_points_to_saved_documents(model):
    with kvsift.sift(model, budget=48) as cache:
        model(tokens(100), **using(cache))
    with pytest.raises(kvsift.KvsiftError, match=r"Document\.save"):
        torch.save(cache, io.BytesIO())
