"""Keys and values stored in 8 or 4 bits."""

import math

import pytest
import torch

import kvsift
from kvsift.cache.codec import decode, encode
from kvsift.integrations.transformers.cache import state_of
from kvsift.native.tape import Tape
from support.models import assert_equal, generate, padded, tiny, tokens, using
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
    first, again = (copy.ask("Why?", max_new_tokens=9) for copy in (document, loaded))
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
    oracle, full = (masked_logits(model, sequence[:, :-1], masks)[:, 129:] for masks in (cuts, []))
    assert 0 < (logits - oracle).norm() < 0.15 * (full - oracle).norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_a_later_turn_reads_exactly_what_the_codes_stand_for(model, bits):
    with kvsift.sift(model, "ada:knorm", budget=16, cache_bits=bits) as cache:
        model(tokens(60), **using(cache))
    snapshot = state_of(cache).engine.export(first_sequence(cache))
    snapshot.layers = [
        layer._replace(slots=layer.slots.dequantised(torch.float32)) for layer in snapshot.layers
    ]
    with kvsift.sift(model, "full") as plain:
        engine = state_of(plain).engine
        state_of(plain).sequences = [engine.restore(snapshot)]
        assert_equal(*(model(tokens(9, 1), **using(kv)).logits for kv in (cache, plain)))


def test_questions_a_b_a_on_one_document_each_equal_a_fresh_run(model, tokenizer):
    reader = kvsift.Reader(model, tokenizer, budget=48, cache_bits=8)
    text, questions = "One document, of some length. " * 4, ["A?", "Then B?", "A?"]
    document = reader.read(text)
    answers = [document.ask(q, max_new_tokens=6).token_ids for q in questions]
    assert answers == [reader.read(text).ask(q, max_new_tokens=6).token_ids for q in questions]


def with_key_bias(norm, dims=slice(None)):
    """Returns a Qwen2 whose first layer has a key bias of this norm, in these dimensions."""
    model = tiny("qwen2", head_dim=16, use_sliding_window=False, layer_types=None)
    bias = model.model.layers[0].self_attn.k_proj.bias
    bias.view(2, 16)[:, dims].normal_()
    bias *= norm / bias.norm()
    return model


def divergence_from_the_full_cache(model, bits, prompt):
    ids = tokens(prompt + 12)
    with kvsift.sift(model, "full", cache_bits=bits) as cache:
        model(ids[:, :prompt], **using(cache))
        steps = [model(token, **using(cache)).logits for token in ids[:, prompt:].split(1, dim=1)]
    exact, rounded = model(ids).logits[:, prompt:].log_softmax(-1), torch.cat(steps, 1)
    return (exact.exp() * (exact - rounded.log_softmax(-1))).sum(-1).mean()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("dims", "prompt"), [(slice(7, None, 8), 600), (slice(None), 40)])
def test_a_large_key_bias_adds_no_error(bits, dims, prompt):
    biased, plain = (
        divergence_from_the_full_cache(with_key_bias(norm, dims), bits, prompt) for norm in (600, 0)
    )
    assert 0 < biased < 1.5 * plain


@pytest.mark.parametrize(("norm", "exact_layers"), [(600, 1), (10, 0)])
@pytest.mark.parametrize(
    "options",
    [
        {"policy": "full"},
        {"policy": "auto", "budget": 40},
        {"policy": "snapkv(window=4)", "budget": 16, "chunk": 20, "hold": True, "renumber": True},
    ],
)
def test_only_a_layer_with_a_large_key_bias_is_left_unquantised(options, norm, exact_layers):
    model = with_key_bias(norm)
    with kvsift.sift(model, cache_bits=8, **options) as cache:
        generate(model, padded([tokens(200), tokens(50, 1)]), cache, 20)
    engine = state_of(cache).engine
    for sequence in state_of(cache).sequences:
        bits = [sequence.kv.table_of(layer).pool.format.bits for layer in range(3)]
        assert bits == [None] * exact_layers + [8] * (3 - exact_layers)
    token_bytes = 2 * 2 * (exact_layers * 16 * 4 + (3 - exact_layers) * (16 + 1))
    assert engine.token_bytes == engine.sizes.schedule(engine.policy).token_bytes == token_bytes


def test_a_tape_replays_quantised_and_unquantised_layers_together(monkeypatch):
    model, replays, replay = with_key_bias(600), [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: replays.append(replay(tape)))

    def logits(compile):
        with kvsift.sift(model, "full", cache_bits=8, compile=compile) as cache:
            return generate(model, tokens(40), cache, 6)[1]

    torch.testing.assert_close(logits(True), logits(False), atol=0.02, rtol=0)
    assert len(replays) >= 5


@pytest.mark.parametrize("large_bias", [3, math.inf])
def test_a_document_opens_whether_or_not_its_biased_layer_is_quantised(
    tokenizer, tmp_path, monkeypatch, large_bias
):
    with monkeypatch.context() as patch:
        patch.setattr("kvsift.probe.layers._LARGE_BIAS", large_bias)
        reader = kvsift.Reader(with_key_bias(600), tokenizer, budget=48, cache_bits=8)
        document = reader.read("One document, of some length. " * 4)
    document.save(tmp_path / "doc")
    loaded = kvsift.Document.load(tmp_path / "doc", with_key_bias(600), tokenizer)
    assert loaded.stats() == document.stats()
    first, again = (copy.ask("Why?", max_new_tokens=1) for copy in (document, loaded))
    assert first.token_ids == again.token_ids
