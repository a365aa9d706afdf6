"""The real LLMLingua, on a tiny causal model."""

import random

import pytest
import torch

import kvsift
from kvsift.repeat.lingua import Compressor
from support.models import assert_equal, tiny
from support.repeating import chosen_from, from_scratch, templated


def text_of(length):
    return "".join(random.Random(length).choices("abcdefghijklmnopqrstuvwxyz", k=length))


def is_subsequence(short, text):
    remaining = iter(text)
    return all(character in remaining for character in short)


@pytest.mark.parametrize("length", [60, 199, 390, 1500])
def test_it_compresses_to_about_its_rate_at_any_length(saved_model, length):
    short = Compressor(str(saved_model), torch.device("cpu"))(text_of(length), 0.3)
    assert is_subsequence(short, text_of(length))
    assert 0.15 < len(short) / length < 0.45


def test_its_cached_losses_equal_the_models_own(saved_model, model):
    lingua = Compressor(str(saved_model), torch.device("cpu"))._lingua
    ids = torch.randint(4, 260, (1, 40))
    _, past = lingua.get_ppl("", "token", ids, torch.ones_like(ids), return_kv=True, end=25)
    losses = lingua.get_ppl("", "token", ids, torch.ones_like(ids), past_key_values=past)
    expected = -model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert_equal(losses, expected[25:])


@pytest.mark.parametrize("name", ["llmlingua", "llmlingua-full"])
def test_both_baselines(saved_model, tokenizer, name):
    model, text = tiny("qwen3"), text_of(300)
    repeat = f"{name}(compressor='{saved_model}')"
    rewritten = kvsift.rewrite(model, tokenizer, text, repeat)
    if name == "llmlingua":
        assert is_subsequence(rewritten.removeprefix(f"{text}\n\nSummary: "), text)
        assert len(text) + 20 < len(rewritten) < 1.4 * len(text)
    else:
        assert is_subsequence(rewritten, f"{text}\n\n{text}")
        assert len(rewritten) < len(text) / 2
    with chosen_from() as steps:
        answer = kvsift.Reader(model, tokenizer, repeat=repeat).chat().ask(text, max_new_tokens=3)
    assert_equal(torch.cat(steps), from_scratch(model, templated(tokenizer, rewritten), answer))
