"""By default an answer runs as far as the context and the memory allow."""

import pytest

from kvsift.protocol.errors import ApiError
from kvsift.text.prompts import Prompts
from support.models import tiny
from support.service import PER_TOKEN, Service, alone

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 2
FIRST = 24


@pytest.fixture(autouse=True)
def short_first_reservations(monkeypatch):
    monkeypatch.setattr("kvsift.serve.admission.INITIAL_ANSWER_TOKENS", FIRST)
    monkeypatch.setattr("kvsift.engine.serving._GROWTHS", (32, 16))


def unlimited(model, tokenizer, **options):
    return Service(model, tokenizer, new_tokens=None, **options)


@pytest.mark.parametrize("check", ["none", "report", "exact"])
def test_an_answer_runs_to_the_end_of_the_context(tokenizer, check):
    model = tiny("llama", max_position_embeddings=256)
    service = unlimited(model, tokenizer)
    delta = service.answer(messages=[{"role": "user", "content": TEXT}], check=check)
    (job,) = service.jobs
    assert (len(job.prompt_ids) + len(job.tokens) - 1, delta.finish_reason) == (256, "length")
    options = {"policy": "full", "budget": None} if check == "exact" else {}
    assert delta.text == alone(model, tokenizer, TEXT, len(job.tokens), **options)


@pytest.mark.parametrize("max_tokens", [None, 10**30])
def test_an_answer_runs_to_the_end_of_the_memory(model, tokenizer, max_tokens):
    service, held = unlimited(model, tokenizer, slots=200), []
    service.on_event = lambda _: held.append(service.metric("cache_bytes"))
    delta = service.answer(messages=[{"role": "user", "content": TEXT}], max_tokens=max_tokens)
    written = len(service.jobs[0].tokens)
    # The cap also holds the budget, and two blocks that are partly empty.
    assert 200 - 48 - 32 - 16 < written <= 200 - 48 - 32
    assert (delta.text, delta.finish_reason) == (alone(model, tokenizer, TEXT, written), "length")
    assert max(held) <= 200 * PER_TOKEN


def test_a_prompt_that_leaves_little_room_gets_a_short_answer_or_advice(model, tokenizer):
    prompt = len(Prompts(tokenizer).conversation([{"role": "user", "content": "When?"}]))
    service = unlimited(model, tokenizer, policy=None, slots=prompt + 32 + 20)
    service.answer()
    assert len(service.jobs[0].tokens) == 20
    with pytest.raises(ApiError, match="This request needs"):
        service.answer(max_tokens=FIRST)
    with pytest.raises(ApiError, match="This request needs"):
        service.submit("When? And why then?")


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_answers_share_the_memory_and_the_newest_gives_way(tokenizer, family):
    model = tiny(family)
    probe = unlimited(model, tokenizer)
    probe.submit(TEXT)
    service = unlimited(model, tokenizer, slots=7 * probe.jobs[0].reserved_bytes // 2 // PER_TOKEN)
    rows, reserved = [], []

    def note(_):
        rows.append(service.metric("running_requests"))
        reserved.append(service.metric("cache_reserved_bytes"))

    service.on_event = note
    for index in range(3):
        service.submit(TEXT[index:], max_tokens=130)
    texts, lengths = service.results(), [len(job.tokens) for job in service.jobs]
    assert max(rows) == 3  # Room for three whole answers would be more than the cap.
    assert max(reserved) <= service.limits.cache_bytes
    assert lengths[0] == 130
    assert FIRST <= lengths[2] < 130
    assert texts == [alone(model, tokenizer, TEXT[i:], n) for i, n in enumerate(lengths)]


def test_under_a_limit_a_request_reserves_all_of_its_answer(model, tokenizer):
    service = Service(model, tokenizer, new_tokens=90, slots=400)
    for index in range(3):
        service.submit(TEXT[index:])
    service.results()
    assert [len(job.tokens) for job in service.jobs] == [90] * 3


def test_an_answer_that_holds_its_cache_needs_no_more_memory(model, tokenizer):
    service = unlimited(model, tokenizer, slots=140, hold=True)
    service.answer(max_tokens=150)
    assert len(service.jobs[0].tokens) == 150


@pytest.fixture(scope="module")
def longrope():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 200}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
    return tiny("phi3", rope_parameters=rope, original_max_position_embeddings=200)


def test_a_check_for_the_metrics_shortens_no_answer(longrope, tokenizer):
    service = unlimited(longrope, tokenizer, check_share=1)
    for max_tokens in (30, 120):
        service.answer(messages=[{"role": "user", "content": TEXT}], max_tokens=max_tokens)
    assert [len(job.tokens) for job in service.jobs] == [30, 120]
    assert service.metric("checked_answers_total") == 1


@pytest.mark.parametrize("initial", [FIRST, 100])
def test_a_checked_answer_ends_where_the_models_rotation_changes(
    longrope, tokenizer, monkeypatch, initial
):
    monkeypatch.setattr("kvsift.serve.admission.INITIAL_ANSWER_TOKENS", initial)
    service = unlimited(longrope, tokenizer)
    delta = service.answer(messages=[{"role": "user", "content": TEXT}], check="exact")
    (job,) = service.jobs
    assert (len(job.prompt_ids) + len(job.tokens) - 1, delta.check.same) == (200, True)
