"""The server's store and checks."""

import json
import threading

import pytest

from kvsift.engine.checkers import Report
from kvsift.protocol.errors import ApiError
from kvsift.store.store import Store
from support.models import tiny
from support.service import PER_TOKEN, Service
from support.storing import TEXT, first_difference

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
OPTIONS = [
    {},
    {"temperature": 0.5, "seed": 1, "min_p": 0.05},
    {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    {"min_tokens": 9, "stop_token_ids": list(range(40, 100))},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]


def sent(service, **options):
    """Returns the request once it has been answered, and its merged deltas."""
    delta = service.answer(**{"prompt": TEXT, "max_tokens": 30} | options)
    return service.jobs[-1], delta


def fresh(model, tokenizer, policy="trail", **options):
    return sent(Service(model, tokenizer, policy), **options)[0].tokens


@pytest.mark.parametrize("policy", ["trail", None])
def test_prompts_share_whole_segments_of_any_prefix(model, tokenizer, policy):
    service, system = Service(model, tokenizer, policy), {"role": "system", "content": TEXT[:300]}

    def chat(*texts):
        roles = ["user", "assistant", "user"]
        return [system, *({"role": r, "content": t} for r, t in zip(roles, texts, strict=False))]

    for messages, cached in [
        (chat(TEXT[:250]), 0),
        (chat("Another client's question."), 256),
        (chat(TEXT[:250], "Some other answer.", "Why?"), 512),
        (chat(TEXT[:250], "Some other answer.", "An edited question?"), 512),
    ]:
        service.answer(messages=messages, max_tokens=12)
        (alone := Service(model, tokenizer, policy)).answer(messages=messages, max_tokens=12)
        assert (service.jobs[-1].cached_tokens, service.jobs[-1].tokens) == (
            cached,
            alone.jobs[0].tokens,
        )
    assert service.metric("reused_tokens_total") == 1280
    assert (service.metric("cache_idle_bytes") > 0) == (policy is None)


def test_salts_share_nothing(model, tokenizer, tmp_path):
    salts = [{"cache_salt": "a"}, {}, {"cache_salt": "b"}, {"cache_salt": "a"}, {}]
    services = (Service(model, tokenizer, store=Store(tmp_path)) for _ in salts)
    cached = [sent(s, **salt)[0].cached_tokens for s, salt in zip(services, salts, strict=True)]
    assert cached == [0, 0, 0, 512, 512]


@pytest.mark.parametrize(
    "options", [{"reuse": "cut"}, {"reuse": "none", "check": "report"}], ids=str
)
def test_a_request_can_keep_out_of_the_store(model, tokenizer, options):
    service = Service(model, tokenizer)
    sent(service, **options)
    assert [sent(service, **o)[0].cached_tokens for o in ({}, options, {})] == [0, 0, 512]


def test_no_answer_can_be_probed_through_the_store(model, tokenizer):
    service = Service(model, tokenizer)
    victim, _ = sent(service, prompt=tokenizer.encode(TEXT)[:510], max_tokens=90, check="exact")
    assert sent(service, prompt=victim.prompt_ids + victim.tokens)[0].cached_tokens == 256


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: json.dumps(options)[:30])
def test_checks_sample_as_the_request_does(model, tokenizer, options):
    service, full = Service(model, tokenizer, "trail"), fresh(model, tokenizer, None, **options)
    report, delta = sent(service, check="report", **options)
    assert report.tokens == fresh(model, tokenizer, **options) != full
    found = delta.check.position, delta.check.token_id, delta.check.full_token_id
    assert found == first_difference(report.tokens, full)
    exact, delta = sent(service, check="exact", **options)
    assert (exact.tokens, delta.check.same) == (full, True)


def test_a_schema_alone_makes_no_difference_to_report(model, tokenizer):
    _, delta = sent(Service(model, tokenizer, None, cache_bits=8), check="report", **OPTIONS[-1])
    assert (delta.check.same, delta.check.passes) == (True, 1)


def test_exact_logprobs_are_the_full_caches(model, tokenizer):
    ours = sent(Service(model, tokenizer), check="exact", logprobs=2, echo=True)[1].logprobs
    full = sent(Service(model, tokenizer, None), logprobs=2, echo=True)[1].logprobs
    assert len(ours) == 30
    assert [t.logprobs.logprob for t in ours] == pytest.approx(
        [t.logprobs.logprob for t in full], abs=1e-4
    )


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_checked_and_unchecked_choices_share_a_batch(tokenizer, family):
    model, sampled = tiny(family), {"temperature": 0.4, "seed": 5, "n": 2, "max_tokens": 30}
    service, alone = Service(model, tokenizer, "trail"), Service(model, tokenizer, "trail")
    for start, check in enumerate(["exact", "report", "none", "exact"]):
        service.submit(TEXT[start:], check=check, **sampled)
        alone.submit(TEXT[start:], **sampled, **({"policy": "full"} if check == "exact" else {}))
    assert service.results() == alone.results()
    assert [job.tokens for job in service.jobs] == [job.tokens for job in alone.jobs]
    assert service.metric("checked_answers_total") == 2
    assert service.metric("cache_reserved_bytes") == service.metric("cache_bytes") == 0


def test_a_share_of_answers_is_checked_for_the_metrics_alone(model, tokenizer):
    service, expected = Service(model, tokenizer, "trail", check_share=1), fresh(model, tokenizer)
    job, delta = sent(service)
    assert (job.tokens, delta.check) == (expected, None)
    sent(service, budget=1000)
    assert [service.metric(f"{n}_answers_total") for n in ("checked", "differing")] == [2, 1]
    service = Service(model, tokenizer, check_share=0.25)
    service.intake._placement._random.seed(0)
    for _ in range(120):
        sent(service, prompt="Hello.", max_tokens=1)
    assert 15 <= service.metric("checked_answers_total") <= 45


def test_a_check_that_fails_costs_only_the_client_who_asked_for_it(model, tokenizer, monkeypatch):
    service = Service(model, tokenizer, "trail", check_share=1)
    monkeypatch.setattr(Report, "_check", lambda _: 1 / 0)
    assert len(sent(service, max_tokens=90)[0].tokens) == 90
    with pytest.raises(ApiError):
        sent(service, check="report")
    assert service.metric("checked_answers_total") == service.metric("running_requests") == 0


def test_a_sampled_check_is_left_out_where_the_cap_has_no_room_for_it(model, tokenizer):
    service = Service(model, tokenizer, "trail", slots=200, check_share=1)
    assert sent(service)[0].tokens == fresh(model, tokenizer)
    with pytest.raises(ApiError, match="needs"):
        sent(service, check="report")


def test_a_request_with_no_budget_past_the_cap_is_answered_exactly(tokenizer):
    model = tiny("llama", max_position_embeddings=4096)
    job, delta = sent(service := Service(model, tokenizer, None, slots=1000), prompt=TEXT * 3)
    assert (job.tokens, delta.check.same) == (fresh(model, tokenizer, None, prompt=TEXT * 3), True)
    assert job.usage.held_bytes == 512 * PER_TOKEN < service.limits.cache_bytes
    with pytest.raises(ApiError, match="Nothing is evicted"):
        sent(Service(model, tokenizer, None, slots=1000, store=Store(limit=0)), prompt=TEXT * 3)


def test_other_answers_go_on_while_a_prefill_waits_for_the_disk(model, tokenizer):
    service, disk = Service(model, tokenizer, packs=False), threading.Event()
    service.store.writer.submit(disk.wait, 30)
    service.submit("Short.", max_tokens=12)
    service.submit(TEXT, max_tokens=1)
    order = []

    def on_event(number):
        order.append(number)
        if service.jobs[0].is_finished:
            disk.set()

    service.on_event = on_event
    service.results()
    assert order.index(1) == len(order) - 1
