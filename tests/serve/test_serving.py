"""The server's scheduler in this process, where the order of events can be fixed."""

import dataclasses
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvsift
from kvsift import Reader
from kvsift.engine.serving import ServingScheduler
from kvsift.eviction.options import Budget
from kvsift.paged.engine import PagedEngine
from kvsift.protocol.errors import ApiError
from kvsift.serve.intake import Intake
from kvsift.text.output_stream import StopText
from support.models import tiny
from support.repeating import random_gate, tokens_through
from support.service import PER_TOKEN, Service, alone
from support.serving import wait_until

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 2


@pytest.fixture(autouse=True)
def a_step_at_each_pause(monkeypatch):
    """The tiny model's layers are too quick for the real rule."""
    monkeypatch.setattr("kvsift.engine.serving._MIN_PREFILL_SECONDS", 0)
    monkeypatch.setattr(
        ServingScheduler, "_step_seconds", property(lambda _: 0, lambda *_: None), raising=False
    )


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("llama", {}),
        ("gemma2", {"chunk": 40}),
        ("llama", {"hold": True, "renumber": True, "chunk": 40}),
    ],
)
def test_rows_of_any_policy_join_and_leave_and_answer_as_alone(
    tokenizer, user_gate_folder, family, mode
):
    model = tiny(family)
    random_gate(user_gate_folder / "gate.safetensors", model, tokenizer)
    requests = [
        (60, {}),
        (3, {"policy": "knorm", "budget": 20}),
        (1, {}),
        (40, {"policy": "h2o", "budget": 70}),
    ]
    if not mode:
        requests += [(9, {"repeat": "partrep"}), (9, {"repeat": "partrep(selector=surprisal)"})]
    service = Service(model, tokenizer, **mode)
    for index, (count, options) in enumerate(requests):
        service.submit(TEXT[index:], max_tokens=count, **options)
    assert service.results() == [
        alone(model, tokenizer, TEXT[index:], count, **options, **mode)
        for index, (count, options) in enumerate(requests)
    ]
    assert service.metric("decode_steps_total") < service.metric("decoded_tokens_total") * 0.7


def test_a_stream_goes_on_between_the_layers_of_another_prompt(model, tokenizer):
    service, written = Service(model, tokenizer, packs=False), {}
    service.on_event = lambda number: written.setdefault(number, len(service.jobs[0].tokens))
    service.submit("Short.", max_tokens=20)
    service.submit(TEXT * 5, max_tokens=1)
    service.results()
    assert written[1] == 2 + model.config.num_hidden_layers


def test_a_disconnect_ends_a_prefill_at_the_next_layer(model, tokenizer):
    def score(layer):
        layers.append(layer.index)
        service.scheduler.cancel(service.jobs[1:])
        return layer.values.norm(dim=-1)

    layers, service = [], Service(model, tokenizer, score, packs=False)
    service.submit("Short.", max_tokens=20)
    service.submit(TEXT)
    service.submit("Never read.")
    assert service.results(1) == [alone(model, tokenizer, "Short.", 20), "", ""]
    assert layers == [0]


def test_what_is_held_never_passes_the_cap(model, tokenizer):
    service, held, rows = Service(model, tokenizer, slots=300), [], []

    def note(_):
        held.append(service.metric("cache_bytes"))
        rows.append(service.metric("running_requests"))

    service.on_event = note
    for index in range(8):
        service.submit(TEXT[index:], max_tokens=40)
    assert all(isinstance(text, str) for text in service.results())
    assert 150 * PER_TOKEN < max(held) <= 300 * PER_TOKEN
    assert max(rows) == 2
    with pytest.raises(ApiError, match="this server has 112"):
        service.submit(TEXT * 3, policy="full")


class FailsLater(kvsift.Scorer):
    def score(self, layer):
        if layer.positions.max() > 170:
            raise RuntimeError("A bug in a scorer.")
        return layer.values.norm(dim=-1)


@pytest.mark.parametrize("text", [TEXT * 2, TEXT], ids=["prefill", "decoding"])
def test_a_job_that_fails_harms_no_other(model, tokenizer, text):
    service = Service(model, tokenizer, FailsLater(), hold=True)
    for prompt in ("Before.", text, "After."):
        service.submit(prompt, max_tokens=60)
    before, after = (
        alone(model, tokenizer, prompt, 60, policy=FailsLater(), hold=True)
        for prompt in ("Before.", "After.")
    )
    assert service.results() == [before, 500, after]
    assert service.metric("cache_reserved_bytes") == 0


def test_when_a_batch_runs_out_of_memory_the_newest_gives_way(model, tokenizer, monkeypatch):
    def decode(self, sequences, tokens, real=PagedEngine.decode):
        if len(sequences) > 2:
            raise torch.OutOfMemoryError
        return real(self, sequences, tokens)

    monkeypatch.setattr(PagedEngine, "decode", decode)
    service, texts = Service(model, tokenizer), ["One.", "Two.", "Three."]
    for text in texts:
        service.submit(text, max_tokens=30)
    assert service.results() == [*(alone(model, tokenizer, text, 30) for text in texts[:2]), 503]


def test_a_finished_job_is_let_go_and_the_model_is_left_as_it_was(model, tokenizer):
    service, before = Service(model, tokenizer), [set(vars(m)) for m in model.modules()]
    for index in range(3):
        service.submit(TEXT[index:], max_tokens=9)
    service.results()
    jobs, service.jobs = list(map(weakref.ref, service.jobs)), []
    gc.collect()
    assert [job() for job in jobs] == [None] * 3
    assert all(
        "forward" not in vars(m).keys() - names
        for m, names in zip(model.modules(), before, strict=True)
    )


def test_a_model_whose_rotation_changes_decodes_one_row_at_a_time(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny("phi3", original_max_position_embeddings=170, rope_parameters=rope)
    service = Service(model, tokenizer)
    for text in (TEXT, "Short."):
        service.submit(text, max_tokens=30, budget=60)
    assert service.results() == [
        alone(model, tokenizer, t, 30, budget=60) for t in (TEXT, "Short.")
    ]


words = st.text("ab", min_size=1, max_size=3)


@given(st.lists(words, min_size=1), st.text("ab", min_size=1, max_size=4))
def test_text_ends_before_its_stop_however_it_is_divided(pieces, stop):
    stopping, sent = StopText([stop]), ""
    for index, piece in enumerate(pieces, start=1):
        if not stopping.stopped:
            sent += stopping.put(piece, last=index == len(pieces))
    assert sent == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize("reuse", ["wide", "cut", "none"])
def test_a_later_turn_under_a_late_cut_answers_as_a_chat_does(model, tokenizer, reuse):
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcdefgh"))] *= 30
    chat, service = (
        Reader(model, tokenizer, "linger", budget=48).chat(reuse=reuse),
        Service(model, tokenizer, "linger"),
    )
    with service.running():
        for text in (TEXT, "Why?"):
            messages = [*chat.messages, {"role": "user", "content": text}]
            service.submit("", messages=messages, max_tokens=20, reuse=reuse)
            expected = chat.ask(text, max_new_tokens=20)
            wait_until(lambda: service.jobs[-1].is_finished and not service.scheduler.active)
            assert service.jobs[-1].tokens == list(expected.token_ids)
    first, second = service.jobs
    prompt = len(first.prompt_ids)
    assert second.reused_tokens == {"wide": 0, "cut": prompt + 19, "none": 0}[reuse]


@pytest.mark.parametrize(("slots", "held"), [(500, 96), (110, 110 - 15 - 32)])
def test_admission_counts_the_first_stage_which_shrinks_to_fit_the_cap(
    model, tokenizer, slots, held
):
    service = Service(model, tokenizer, "linger", slots=slots)
    for number in range(4):
        service.submit(f"{number} {TEXT}", max_tokens=20)
    assert service.jobs[0].reserved_bytes == (held + 15 + 32) * PER_TOKEN
    assert all(isinstance(text, str) for text in service.results())
    assert {(job.usage.kept_tokens, job.usage.held_bytes) for job in service.jobs} == {
        (48, held * PER_TOKEN)
    }


def test_memory_running_out_in_a_cut_fails_its_rows_as_that(model, tokenizer, monkeypatch):
    service = Service(model, tokenizer)
    for number in range(2):
        service.submit(f"{number} {TEXT}", max_tokens=20)
    service.scheduler.step()
    with monkeypatch.context() as patch:
        patch.setattr(service.engine.manager, "store", mock.Mock(side_effect=MemoryError))
        assert service.results() == [503, 503]
    assert service.engine.manager.used_bytes == service.scheduler.prefix_cache.kv_bytes


def test_layers_that_a_scorer_leaves_whole_are_counted(model, tokenizer):
    service, whole = Service(model, tokenizer), "knorm(skip_layers=2)"
    service.submit(TEXT, policy=whole, max_tokens=20)
    reserved = service.jobs[0].reserved_bytes
    service.results()
    usage = service.jobs[0].usage
    assert usage.cache_bytes > 2 * 48 * PER_TOKEN
    assert 0 <= reserved - usage.cache_bytes - (20 + 32) * PER_TOKEN < PER_TOKEN

    with pytest.raises(ApiError, match=r"needs .* of cache"):
        Service(model, tokenizer, slots=120).submit(TEXT, policy=whole, max_tokens=20)
    limits = dataclasses.replace(service.limits, budget=Budget.parse(48))
    service.intake = Intake(
        service.scheduler, service.model, service.defaults, limits, service.store
    )
    with pytest.raises(ApiError, match="this server allows 48"):
        service.submit(TEXT, policy=whole)


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("options", [{}, {"repeat": "partrep(selector=surprisal)"}])
def test_choices_share_one_prefill_and_equal_requests_of_their_own(
    model, tokenizer, packs, options
):
    options = options | {"temperature": 1, "max_tokens": 20}
    service, apart = Service(model, tokenizer, packs=packs), Service(model, tokenizer)
    for nth in range(3):
        apart.submit(TEXT, seed=5 + nth, **options)
    apart.results()
    service.submit(TEXT, n=3, seed=5, **options)
    with tokens_through(model.model.layers[0]) as counts:
        service.results()
    assert sum(count > len(TEXT) for count in counts) == 1
    assert [job.tokens for job in service.jobs] == [job.tokens for job in apart.jobs]
    assert len({tuple(job.tokens) for job in service.jobs}) == 3


def test_more_choices_than_fit_at_once_answer_as_if_all_did(model, tokenizer):
    roomy, tight = Service(model, tokenizer), Service(model, tokenizer, slots=300)
    for service in (roomy, tight):
        service.submit(TEXT, n=5, seed=5, temperature=1, max_tokens=20)
    assert 2 * tight.jobs[0].reserved_bytes <= 300 * PER_TOKEN < 3 * tight.jobs[0].reserved_bytes
    assert tight.results() == roomy.results()
    assert tight.metric("cache_reserved_bytes") == 0


def test_choices_still_share_a_prefill_when_another_prompt_fails(model, tokenizer):
    service = Service(model, tokenizer)
    service.submit("Short.", keep=["no such text"], n=2)
    service.submit(TEXT, n=3, max_tokens=2)
    with tokens_through(model.model.layers[0]) as counts:
        service.results()
    assert sum(count > len(TEXT) for count in counts) == 1
    assert [job.finish_reason for job in service.jobs] == [None] * 2 + ["length"] * 3


def test_the_limit_on_budgets_counts_what_hold_grows_back_to(model, tokenizer):
    service = Service(model, tokenizer, "knorm", hold=True)
    limits = dataclasses.replace(service.limits, budget=Budget.parse(60))
    service.intake = Intake(
        service.scheduler, service.model, service.defaults, limits, service.store
    )
    service.submit(TEXT, budget=60)
    with pytest.raises(ApiError, match="keep 61 tokens, and this server allows 60"):
        service.submit(TEXT, budget=61)


def test_a_request_marks_what_must_stay(model, tokenizer):
    service, marks = Service(model, tokenizer), {"keep": "spare key", "focus": "blue"}
    service.submit(TEXT, max_tokens=9, **marks)
    service.submit(TEXT, keep=["no such text"])
    chat = Reader(model, tokenizer, budget=48).chat()
    assert service.results() == [chat.ask(TEXT, max_new_tokens=9, **marks).text, 400]
    assert alone(model, tokenizer, TEXT, 9) != chat.messages[1]["content"]


@pytest.mark.parametrize("word", ["plain ", "<|end|>"])
def test_a_huge_prompt_is_refused_before_most_of_it_is_tokenised(model, tokenizer, word):
    service = Service(model, tokenizer)
    with (
        mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode,
        pytest.raises(kvsift.KvsiftError, match=r"has over [\d,]+ tokens"),
    ):
        service.submit(word * 300_000)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 50_000


@pytest.mark.skipif(sys.platform != "linux", reason="threads are listed in /proc")
def test_the_thread_that_opens_the_scheduler_gives_up_its_openmp_workers(model, tokenizer):
    service, usual = Service(model, tokenizer), torch.get_num_threads()

    def threads():
        return set(Path("/proc/self/task").iterdir())

    def load_and_serve():
        torch.set_num_threads(2)
        before = threads()
        torch.ones(2**20).sum()
        workers = threads() - before
        assert workers
        with service.running():
            wait_until(lambda: not workers & threads(), seconds=10)

    try:
        with ThreadPoolExecutor(1) as new_thread:
            new_thread.submit(load_and_serve).result()
    finally:
        torch.set_num_threads(usual)
