"""Keys and values stored in 8 or 4 bits."""

import pytest
import torch

import kvsift
from kvsift.cache.codec import decode, encode
from kvsift.integrations.transformers.cache import state_of
from support.models import assert_equal, generate, tiny, tokens, using
from support.oracle import every_cut, first_sequence, masked_logits


def vectors():
    torch.manual_seed(0)
    return torch.randn(20_000, 16) * torch.logspace(-2, 3, 20_000)[:, None]


def test_the_error_is_within_half_a_step_of_each_vectors_own_scale():
    exact = torch.cat([vectors() * 100, vectors() / 1000, torch.zeros(1, 16)])
    error = (decode(*encode(exact), torch.float32) - exact).abs().amax(dim=1)
    assert (error <= exact.abs().amax(dim=1) / 227).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", [8, 4])
def test_storing_again_at_each_cut_loses_nothing_more(dtype, bits):
    stored = encode(vectors(), bits)
    assert all(map(torch.equal, encode(decode(*stored, dtype), bits), stored))


@pytest.mark.parametrize("dim", [64, 96])
def test_in_4_bits_the_error_is_a_tenth_of_the_norm_even_with_an_outlier(dim):
    torch.manual_seed(0)
    exact = torch.randn(2000, dim)
    exact[1000:, 3] = 30
    errors = (decode(*encode(exact, 4), torch.float32) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.mean() < 0.11
    assert errors.max() < 0.2


def test_4_bits_hold_twice_the_tokens_and_are_saved_whole(model, tokenizer, tmp_path):
    reader = kvsift.Reader(model, tokenizer, "kvzip", budget="6000B", cache_bits=4)
    document = reader.read("One document, of some length. " * 6)
    assert document.stats().kept_tokens == (6000 // (2 * 3 * 2 * (4 + 1)),)
    document.save(tmp_path / "four")
    loaded = kvsift.Document.load(tmp_path / "four", model, tokenizer)
    first, again = (own.ask("Why?", max_new_tokens=9) for own in (document, loaded))
    assert (first.token_ids, first.cache_bytes) == (again.token_ids, again.cache_bytes)


@pytest.mark.parametrize(("budget", "kept"), [(64, 64), ("10800B", 100)])
def test_a_token_takes_a_byte_a_number_and_one_for_each_scale(model, budget, kept):
    with kvsift.sift(model, "global:snapkv", budget=budget, cache_bits=8) as cache:
        model(tokens(250), **using(cache))
    assert cache.stats().kept_tokens == (kept,)
    assert first_sequence(cache).kv.token_bytes == kept * 2 * 3 * 2 * (8 + 1)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_distance_to_the_oracle_is_small_beside_what_eviction_does(family):
    model = tiny(family)
    options = {"budget": 16, "cache_bits": 8, "chunk": 20, "hold": True}
    with kvsift.sift(model, "ada:snapkv(window=4)", **options) as cache, every_cut() as cuts:
        sequence, logits = generate(model, tokens(130), cache, 14)
    oracle, full = (masked_logits(model, sequence[:, :-1], own)[:, 129:] for own in (cuts, []))
    assert 0 < (logits - oracle).norm() < 0.15 * (full - oracle).norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_later_turn_reads_exactly_what_the_codes_stand_for(model, bits):
    with kvsift.sift(model, "ada:knorm", budget=16, cache_bits=bits) as cache:
        model(tokens(60), **using(cache))
    snapshot = state_of(cache).engine.export(first_sequence(cache))
    snapshot.layers = [
        own._replace(slots=own.slots.dequantised(torch.float32)) for own in snapshot.layers
    ]
    with kvsift.sift(model, "full") as plain:
        engine = state_of(plain).engine
        state_of(plain).sequences = engine.adopt([snapshot], [engine.policy], [0])
        assert_equal(*(model(tokens(9, 1), **using(each)).logits for each in (cache, plain)))


def test_questions_a_b_a_on_one_document_each_equal_a_fresh_run(model, tokenizer):
    reader = kvsift.Reader(model, tokenizer, budget=48, cache_bits=8)
    text, questions = "One document, of some length. " * 4, ["A?", "Then B?", "A?"]
    document = reader.read(text)
    answers = [document.ask(q, max_new_tokens=6).token_ids for q in questions]
    assert answers == [reader.read(text).ask(q, max_new_tokens=6).token_ids for q in questions]
