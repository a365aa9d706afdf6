"""Clients share the server's caches, and none may change or read another's answer."""

import re

import pytest
import torch

from kvsift.protocol.errors import ApiError
from support.models import generate
from support.service import Service

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 5
EVERY_REUSE = pytest.mark.parametrize("reuse", ["wide", "cut"])


@pytest.fixture
def model(model, tokenizer):
    """It writes only letters, so that its answers are text which a client can send back."""
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcdefgh"))] *= 30
    return model


def sent(service, **options):
    """Returns the request once it has been answered."""
    service.answer(**{"max_tokens": 8} | options)
    return service.jobs[-1]


@EVERY_REUSE
@pytest.mark.parametrize("policy", ["auto", "snapkv"])
@pytest.mark.parametrize("first", [{}, {"keep": ["boiler"]}, {"max_tokens": 1}], ids=str)
def test_a_question_is_not_answered_from_anothers_cut_of_the_text(
    model, tokenizer, policy, first, reuse
):
    service, question = Service(model, tokenizer, policy), {"prompt": f"{TEXT}Where?"}
    alone = sent(Service(model, tokenizer, policy), **question, reuse=reuse)
    sent(service, prompt=TEXT, reuse=reuse, **first)
    after = sent(service, **question, reuse=reuse)
    assert (after.reused_tokens, after.tokens) == (0, alone.tokens)


def test_only_a_continuation_under_the_same_marks_goes_on(model, tokenizer):
    service, reuse = Service(model, tokenizer), "cut"
    first = sent(service, prompt=TEXT, keep=["boiler"], reuse=reuse)
    later = {"prompt": f"{TEXT}{first.stream.text} Why?", "reuse": reuse}
    assert sent(service, **later, keep=["spare"]).reused_tokens == 0
    assert sent(service, **later, keep=["boiler"]).reused_tokens >= len(first.prompt_ids)


@EVERY_REUSE
@pytest.mark.parametrize("policy", ["auto", "snapkv", None])
def test_a_partly_right_guess_at_an_answer_looks_like_a_wrong_one(model, tokenizer, policy, reuse):
    (wrong,) = tokenizer.encode("#")

    def reused_by(right_tokens):
        service = Service(model, tokenizer, policy)
        victim = sent(service, prompt=TEXT, reuse=reuse)
        guess = victim.prompt_ids + victim.tokens[:right_tokens] + [wrong] * 2
        return sent(service, prompt=guess, reuse=reuse, max_tokens=1).cached_tokens

    whole = 256 if reuse == "wide" else len(tokenizer.encode(TEXT))
    expected = 0 if policy and reuse == "cut" else whole
    assert [reused_by(right) for right in (0, 1, 4, 7)] == [expected] * 4
    assert reused_by(8) >= whole


def test_an_answer_that_is_tokenised_another_way_still_continues(model, tokenizer):
    service = Service(model, tokenizer, "trail")
    first = sent(service, prompt=TEXT, reuse="cut")
    later = sent(service, prompt=f"{TEXT}\n{first.stream.text} Why?", reuse="cut")
    assert later.reused_tokens == len(first.prompt_ids)


def test_a_document_serves_any_marks_but_no_longer_document(model, tokenizer):
    def ask(service, text, **marks):
        messages = [{"role": "user", "content": f"{text}\n\nWhere?"}]
        return sent(service, messages=messages, reuse_documents=True, **marks)

    service, longer = Service(model, tokenizer), f"{TEXT}\n\n{TEXT}"
    first = ask(service, TEXT)
    assert ask(service, TEXT, focus="Where").reused_tokens == len(first.document) > 0
    after, alone = ask(service, longer), ask(Service(model, tokenizer), longer)
    assert (after.reused_tokens, after.tokens) == (0, alone.tokens)


@pytest.mark.parametrize(("policy", "kept"), [("linger", 96), ("auto", 48), ("trail", 48)])
def test_a_reused_document_is_wide_only_under_linger(model, tokenizer, policy, kept):
    service = Service(model, tokenizer, policy)
    messages = [{"role": "user", "content": f"{TEXT}\n\nWhere?"}]
    choice = sent(service, messages=messages, reuse_documents=True)
    document = service.scheduler.prefix_cache.find_document(choice.settings, choice.document)
    assert document.kv.kept_tokens == kept


def test_with_no_budget_a_reused_prompt_gives_stocks_answer(model, tokenizer):
    service, ids = Service(model, tokenizer, None), tokenizer.encode(f"{TEXT * 2}Where?")
    first, later = sent(service, prompt=TEXT * 2), sent(service, prompt=ids)
    assert later.reused_tokens == len(first.prompt_ids)
    assert later.usage.kept_tokens == len(ids) > 512
    assert later.tokens == generate(model, torch.tensor([ids]), new=8)[0][0, len(ids) :].tolist()


def test_a_request_can_ask_a_server_with_no_budget_to_evict(model, tokenizer):
    service = Service(model, tokenizer, None)
    for options, kept in [({"budget": 64}, 64), ({"policy": "snapkv"}, 512)]:
        assert round(sent(service, prompt=TEXT * 2, **options).usage.kept_tokens) == kept
    assert sent(service, prompt=TEXT * 2, repeat="none").usage.kept_tokens == len(TEXT) * 2


def test_an_uncut_request_past_the_cap_is_told_the_largest_budget(model, tokenizer):
    service = Service(model, tokenizer, None, slots=300)
    with pytest.raises(ApiError, match="Nothing is evicted") as refusal:
        sent(service, prompt=TEXT)
    budget = int(re.search(r"would fit is (\d+)", str(refusal.value))[1])
    assert sent(service, prompt=TEXT, budget=budget).finish_reason == "length"
    with pytest.raises(ApiError, match="Lower the budget"):
        sent(service, prompt=TEXT, budget=budget + 1)
