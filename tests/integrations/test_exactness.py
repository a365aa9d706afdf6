"""Logits against stock transformers, and against the masking oracle."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvsift
from kvsift.attention import torch_decode, torch_prefill
from kvsift.models import tuning
from support.models import FAMILIES, assert_equal, config_of, generate, padded, tiny, tokens, using
from support.oracle import masked_logits, snapshot

BASES = ["snapkv(window=4)", "pyramidkv(window=4)", "h2o(window=4)", "cake(window=4)"]
BASES += ["knorm", "streaming", "random"]
POLICIES = BASES + [f"graphkv:{base}" for base in BASES]


def assert_matches_oracle(model, policy, prompt, budget=16, new=6, **options):
    n = prompt.shape[1]
    with kvsift.sift(model, policy, budget=budget) as cache:
        sequence, logits = generate(model, prompt, cache, new, **options)
    expected = masked_logits(model, sequence[:, :-1], [snapshot(model, cache, n)])
    assert_equal(logits, expected[:, n - 1 :])
    # The comparison means something only if eviction moved the logits.
    assert (logits - masked_logits(model, sequence[:, :-1], [])[:, n - 1 :]).abs().max() > 0.01


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("policy", ["full", "graphkv:snapkv"])
def test_evicting_nothing_equals_stock(family, policy):
    model = tiny(family)
    batch = padded([tokens(64), tokens(5, 1), tokens(40, 2)])
    with kvsift.sift(model, policy, budget=64) as cache:
        sequences, logits = generate(model, batch, cache)
    stock_sequences, stock_logits = generate(model, batch)
    assert_equal(logits, stock_logits)
    assert torch.equal(sequences, stock_sequences)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("policy", ["graphkv:snapkv(window=4)", "h2o(window=4)", "cake(window=4)"])
def test_every_family_equals_the_oracle(family, policy):
    assert_matches_oracle(tiny(family), policy, tokens(64))


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_equals_the_oracle(model, policy):
    assert_matches_oracle(model, policy, tokens(64))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_an_answer_that_outgrows_its_storage_and_its_window(family):
    assert_matches_oracle(tiny(family), "pyramidkv(window=4)", tokens(64), new=70)


def test_gemma_3_with_its_vision_tower():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = config_of("gemma3_text").to_dict()
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    with kvsift.sift(model, "full") as cache:
        inputs = padded([tokens(64), tokens(9, 1)]) | {"token_type_ids": torch.zeros(2, 64).long()}
        assert_equal(generate(model, inputs, cache)[1], generate(model, inputs)[1])
    with kvsift.sift(model, "knorm", budget=10) as cache:
        generate(model, tokens(64), cache, new=1)
    assert cache.stats().kept_tokens == (10,)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("policy", ["snapkv(window=4)", "h2o(window=4)"])
def test_block_sizes_change_nothing(family, policy, monkeypatch):
    model = tiny(family)

    def run():
        with kvsift.sift(model, policy, budget=16) as cache:
            return torch.cat([model(tokens(n), **using(cache)).logits for n in (64, 23, 1)], dim=1)

    whole = run()
    monkeypatch.setitem(torch_prefill._WEIGHTS_PER_BLOCK, "cpu", 900)
    monkeypatch.setitem(tuning._MLP_TOKENS, "cpu", 10)
    assert_equal(run(), whole)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_long_unequal_rows_equal_stock_where_their_blocks_lie(family, monkeypatch):
    model = tiny(family)
    batch = padded([tokens(200), tokens(200, 1), tokens(9, 2)])
    monkeypatch.delattr(torch_decode, "_all_blocks")
    monkeypatch.setattr(torch_decode, "_SLOTS_WORTH_A_CALL", 0)
    with kvsift.sift(model, "full") as cache:
        assert_equal(generate(model, batch, cache)[1], generate(model, batch)[1])


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_unequal_layers_then_five_tokens_in_one_call(family):
    model, ids = tiny(family), tokens(70)
    with kvsift.sift(model, "pyramidkv(window=4)", budget=20) as cache:
        logits = [model(ids[:, :64], **using(cache)).logits]
        cuts = [snapshot(model, cache, 64)]
        assert len({len(layer[0]) for layer in cuts[0][1]}) > 1
        logits.append(model(ids[:, 64:69], **using(cache)).logits)
        cuts.append(snapshot(model, cache, 69))
        logits.append(model(ids[:, 69:], **using(cache)).logits)
    assert_equal(torch.cat(logits, dim=1), masked_logits(model, ids, cuts))


@pytest.mark.parametrize("rows", [[tokens(50)], [tokens(50), tokens(9, 1)]])
def test_the_last_token_does_not_move_earlier_logits(model, rows):
    batch, logits = padded(rows), []
    for last in (7, 8):
        batch["input_ids"][:, -1] = last
        with kvsift.sift(model, "graphkv:h2o(window=4)", budget=8) as cache:
            logits.append(model(**batch, **using(cache)).logits)
    assert torch.equal(logits[0][:, :-1], logits[1][:, :-1])
    assert not torch.equal(logits[0][:, -1], logits[1][:, -1])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("policy", ["snapkv(window=8)", "graphkv(similarity=qq):h2o(window=4)"])
@pytest.mark.parametrize("chunk", [1, 21])
def test_prefill_chunk_size_changes_nothing(family, policy, chunk):
    model, results, widths = tiny(family), [], []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: widths.append(x[0].shape[1])
    )
    for size in (None, chunk):
        with kvsift.sift(model, policy, budget=16) as cache:
            widths.clear()
            results.append(generate(model, tokens(64), cache, prefill_chunk_size=size)[1])
    assert max(widths) == chunk
    assert_equal(*results)


def longrope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return tiny("phi3", original_max_position_embeddings=32, rope_parameters=rope)


def test_phi3_past_its_original_context_still_evicts():
    assert_matches_oracle(longrope(), "snapkv(window=4)", tokens(64))


def test_phi3_crossing_its_original_context_rereads_with_the_long_rotation():
    model = longrope()
    with kvsift.sift(model, "full") as cache:
        sequence, logits = generate(model, tokens(30), cache)
    afresh = [model(sequence[:, :end], use_cache=False).logits[:, -1] for end in range(30, 36)]
    assert_equal(logits, torch.stack(afresh, dim=1))
    with kvsift.sift(model, "knorm", budget=8) as cache:
        generate(model, tokens(30), cache)
    assert cache.stats().kept_tokens == (8 + 2,)


def test_phi3_refuses_a_batch_on_both_sides_of_its_original_context():
    model = longrope()
    with kvsift.sift(model, "full") as cache, pytest.raises(kvsift.KvsiftError, match="longrope"):
        generate(model, padded([tokens(20), tokens(30)]), cache)
