"""The memory that is really held."""

import pytest
import torch

import kvsift
from kvsift.attention import torch_prefill
from kvsift.models.attention_hook import running_pass
from support.models import generate, padded, tiny, tokens, using
from support.oracle import first_sequence
from support.watch import Operations, float_bytes_reachable_from

PER_TOKEN = 2 * 3 * 2 * 8 * 4  # keys and values x layers x KV heads x dim x float32
SLACK = 15  # In a head's first block, and again in its last.


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize(
    "policy", ["graphkv(similarity=qq):snapkv", "pyramidkv", "cake", "h2o", "knorm"]
)
def test_a_cut_prompt_holds_its_budget_in_kv_heads(family, policy):
    model = tiny(family)
    with kvsift.sift(model, policy, budget=64) as cache:
        model(tokens(500), **using(cache))
    stats = cache.stats()
    assert float_bytes_reachable_from(cache) == stats.cache_bytes <= (64 + SLACK) * PER_TOKEN
    assert first_sequence(cache).kv.token_bytes == 64 * PER_TOKEN
    assert stats.full_cache_bytes == 500 * PER_TOKEN
    assert stats.position_bytes == stats.cache_bytes // 16  # 4 bytes a slot, beside 64.
    assert (stats.seen_tokens, stats.kept_tokens) == ((500,), (64,))


@pytest.mark.parametrize("policy", ["snapkv", "cake", "pyramidkv"])
@pytest.mark.parametrize("new", [1, 2, 33, 66, 150])
def test_a_batch_stays_within_budget_plus_answer_plus_slack(model, policy, new):
    with kvsift.sift(model, policy, budget=0.5) as cache:
        generate(model, padded([tokens(80), tokens(900), tokens(5)]), cache, new)
    stats, held = cache.stats(), 40 + 450 + 5 + 3 * (new - 1)
    assert sum(stats.kept_tokens) == held
    assert float_bytes_reachable_from(cache) == stats.cache_bytes
    assert held * PER_TOKEN <= stats.cache_bytes <= (held + 3 * 2 * SLACK) * PER_TOKEN


@pytest.mark.parametrize(("dtype", "kept"), [(torch.float32, 53), (torch.bfloat16, 106)])
def test_a_budget_in_bytes(model, dtype, kept):
    with kvsift.sift(model.to(dtype), budget="20KiB") as cache:
        model(tokens(500), **using(cache))
    assert cache.stats().kept_tokens == (kept,)
    assert first_sequence(cache).kv.token_bytes <= 20 * 1024


@pytest.mark.parametrize(
    "policy", ["snapkv", "pyramidkv", "h2o", "knorm", "cake", "streaming", "random"]
)
@pytest.mark.parametrize(("n", "layers"), [(1, 3), (2, 3), (10, 3), (10, 1), (100, 1)])
def test_short_prompts_and_lone_layers_never_empty_a_layer(policy, n, layers):
    model = tiny("llama", num_hidden_layers=layers)
    with kvsift.sift(model, f"graphkv:{policy}", budget=0.1) as cache:
        assert generate(model, tokens(n), cache, new=3)[1].isfinite().all()
    assert all((cache.kept_positions(layer) < n).any(dim=1).all() for layer in range(layers))


@pytest.mark.parametrize("policy", ["pyramidkv(window=2)", "cake(window=2)"])
def test_a_prompt_that_fits_is_left_alone(model, policy):
    with kvsift.sift(model, policy, budget=10) as cache:
        model(tokens(10), **using(cache))
    assert all(cache.kept_positions(layer).shape == (2, 10) for layer in range(3))


def test_a_sliding_layer_frees_what_has_left_its_window():
    model = tiny("gemma2")
    with kvsift.sift(model, "full") as cache:
        model(tokens(100), **using(cache))
    expected = (7 + 100 + 7) * PER_TOKEN // 3
    assert first_sequence(cache).kv.token_bytes == cache.stats().full_cache_bytes == expected
    assert float_bytes_reachable_from(cache) == (16 + 112 + 16) * PER_TOKEN // 3


@pytest.mark.parametrize("policy", ["snapkv", "cake"])
def test_each_layer_is_cut_before_the_next_is_read(policy):
    model, held = tiny("llama", num_hidden_layers=6), []
    with kvsift.sift(model, policy, budget=40) as cache:
        for layer in model.model.layers:
            layer.register_forward_hook(
                lambda *_: held.append(float_bytes_reachable_from(running_pass.get()[0]))
            )
        model(tokens(900), **using(cache))
    assert len(held) == 6
    assert max(held) <= (40 + 1) * 2 * PER_TOKEN


@pytest.mark.parametrize(
    ("family", "policy"),
    [("llama", "h2o"), ("gemma2", "snapkv"), ("mistral", "snapkv"), ("gpt_oss", "h2o")],
)
def test_no_tokens_by_tokens_matrix(family, policy):
    n = 4000
    model = tiny(family, max_position_embeddings=n)
    with kvsift.sift(model, policy, budget=64) as cache, Operations() as operations:
        model(tokens(n), logits_to_keep=1, **using(cache))
    assert operations.largest <= 4 * torch_prefill._WEIGHTS_PER_BLOCK["cpu"] < n * n
