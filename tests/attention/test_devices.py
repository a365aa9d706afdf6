"""What goes wrong only in 16 bits, or only in some GPUs' fused kernels."""

import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import kvsift
from kvsift.attention import torch_prefill
from kvsift.models.fused import fused_ropes
from kvsift.models.patches import Patches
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
    batch = {name: own.to(DEVICE) for name, own in padded([tokens(150), tokens(20, 1)]).items()}
    with kvsift.sift(model, policy, budget=48) as cache:
        sequences, ours = generate(model, batch, cache, new=12)
    fed = sequences[:1, :-1].cpu()
    oracle = masked_logits(exact, fed, [snapshot(exact, cache, 150)])[:, 149:]
    stock_error = model(fed.to(DEVICE)).logits[:, 149:].cpu() - exact(fed).logits[:, 149:]
    assert ours.isfinite().all()
    assert (ours[:1].cpu() - oracle).norm() < 2 * stock_error.norm()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_no_fused_call_has_a_mask_with_expanded_keys_or_may_go_to_cudnn(family, monkeypatch):
    fused, masked = F.scaled_dot_product_attention, []

    def checked(query, key, value, mask=None, **options):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        masked.extend([] if mask is None else [key, value])
        return fused(query, key, value, mask, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", checked)
    monkeypatch.setattr(torch_prefill, "_fuses_on_cpu", lambda *_: False)
    model = tiny(family)
    with kvsift.sift(model, budget=48, chunk=65) as cache:
        generate(model, tokens(300), cache)
    assert masked
    assert all(0 not in own.stride() for own in masked)


def test_with_no_fused_kernel_for_the_dtype_attention_goes_in_blocks(monkeypatch):
    """As for bfloat16 on a T4, where torch would fall back to the whole matrix."""
    n = 3000
    model = tiny("llama", max_position_embeddings=n, num_hidden_layers=1)
    expected = model(tokens(n), logits_to_keep=1).logits
    monkeypatch.setattr(torch_prefill, "_fuses_on_cpu", lambda *_: False)
    monkeypatch.setattr(torch_prefill, "_NOT_CUDNN", [torch.nn.attention.SDPBackend.MATH])
    with kvsift.sift(model) as cache, Operations() as operations:
        assert_equal(model(tokens(n), logits_to_keep=1, **using(cache)).logits, expected)
    assert operations.largest < n * n


@pytest.mark.parametrize("family", [*FAMILIES, "cohere", "glm4"])
def test_the_fused_rotation_replaces_only_its_like(family):
    model = tiny(family)
    expected, patches = model(tokens(20)).logits, list(fused_ropes(model))
    with Patches(patches), mock.patch("kvsift.models.fused.backend_for") as backend_for:
        backend_for().rotate.side_effect = kvsift.attention.backend.TORCH.rotate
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
