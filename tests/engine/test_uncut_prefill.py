"""A prompt that keeps every token is written straight into blocks, and equals stock's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsift
from kvsift.integrations.transformers.cache import state_of
from kvsift.paged import engine
from support.models import assert_equal, generate, padded, tiny, tokens, using

PASS = 40


@pytest.fixture(autouse=True, scope="module")
def short_passes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(kvsift.models.tuning._MLP_TOKENS, "cpu", PASS)
        yield


@pytest.fixture
def in_place(monkeypatch):
    """The length of each prompt that took this path."""
    lengths, original = [], engine.prefill_in_place

    def noting(prefill, manager):
        lengths.append(len(prefill.job.prompt.ids))
        return original(prefill, manager)

    monkeypatch.setattr(engine, "prefill_in_place", noting)
    return lengths


@pytest.mark.parametrize(
    ("family", "takes_the_path"),
    [("llama", True), ("qwen3", True), ("gpt2", True), ("mixtral", True), ("gemma2", False)],
)
def test_a_batch_has_stocks_logits(family, takes_the_path, in_place):
    model, inputs = tiny(family), padded([tokens(131), tokens(7, 1), tokens(48, 2)])
    with kvsift.sift(model) as cache:
        ids, logits = generate(model, inputs, cache, new=20)
    expected_ids, expected_logits = generate(model, inputs, new=20)
    assert torch.equal(ids, expected_ids)
    assert_equal(logits, expected_logits)
    assert in_place == ([131, 48] if takes_the_path else [])
    assert cache.stats().kept_tokens == (150, 26, 67) or not takes_the_path


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(2, 90)), min_size=2, max_size=4))
def test_later_turns_have_stocks_logits_and_leave_their_parent_alone(turns):
    model, history = tiny("llama"), tokens(0)
    with kvsift.sift(model) as cache:
        for seed, (taken_back, added) in enumerate(turns):
            parent, earlier = cache.fork(), history
            history = torch.cat([history[:, : -taken_back or None], tokens(added, seed)], dim=1)
            expected = generate(model, history)[1]
            history, logits = generate(model, history, cache)
            assert_equal(logits, expected)
            if earlier.numel():
                again = model(earlier[:, -1:], **using(parent)).logits[:, -1]
                assert_equal(again, model(earlier).logits[:, -1])


def test_questions_share_their_documents_blocks(model, in_place):
    document = tokens(320)
    with kvsift.sift(model) as cache:
        model(document, **using(cache), logits_to_keep=1)
        manager, forks = state_of(cache).engine.manager, [cache.fork() for _ in range(4)]
        before = manager.used_bytes
        for seed, fork in enumerate(forks):
            generate(model, torch.cat([document, tokens(9, seed)], dim=1), fork, new=3)
        assert manager.used_bytes == before * (320 + 4 * 16) // 320
    assert in_place == [320, 329, 329, 329, 329]


def test_the_torch_backend_decodes_it_too(model, torch_backend, in_place):
    with kvsift.sift(model) as cache:
        first = generate(model, tokens(101), cache)[0]
        history = torch.cat([first, tokens(30, 1)], dim=1)
        assert_equal(generate(model, history, cache)[1], generate(model, history)[1])
    assert in_place == [101, 137]


def test_a_turn_after_a_repetitions_cut_is_not_taken_for_uncut(model, tokenizer, in_place):
    chat = kvsift.Reader(model, tokenizer, repeat="echo").chat()
    for text in ("The boiler burns pellets, and the key is under the pot.", "Where?"):
        answer = chat.ask(text, max_new_tokens=3)
    assert answer.kept_tokens < answer.read_tokens
    assert in_place == []
