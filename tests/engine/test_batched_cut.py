"""Rows that are due in the same step are cut together, and keep what each would keep alone."""

from unittest import mock

import pytest

import kvsift
from benchmarks import cuts
from kvsift.engine.engine import DecodeOptions
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.options import Marks, Mode
from kvsift.eviction.policy import Policy
from kvsift.paged import cut
from kvsift.paged.engine import PagedEngine
from support.models import tiny, tokens

LENGTHS = 150, 97, 230, 41, 150


def answered(engine, rows, new=18):
    """rows are (length, seed, policy, marks). Returns each row's tokens and kept positions."""
    requests = [
        Request(
            Prompt(tokens(length, seed)[0].tolist(), marks=marks),
            SamplingParams(max_new_tokens=new),
            policy=policy,
        )
        for length, seed, policy, marks in rows
    ]
    Scheduler(engine).run(requests)
    layers = [engine.export(request.sequence).layers for request in requests]
    kept = [[layer.dense().positions.tolist() for layer in row] for row in layers]
    return [(request.tokens, row) for request, row in zip(requests, kept, strict=True)]


def assert_as_alone(engine, rows, passes, new=18):
    with mock.patch.object(cut, "_cut_in_one_pass", wraps=cut._cut_in_one_pass) as in_one_pass:
        together = answered(engine, rows, new)
    assert [len(call.args[1]) for call in in_one_pass.call_args_list] == passes
    assert together == [answered(engine, [row], new)[0] for row in rows]


def plain_rows(lengths=LENGTHS):
    return [(length, seed, None, Marks()) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("family", "policy", "budget", "mode"),
    [
        ("llama", "auto", 40, {}),
        ("llama", "auto", 0.3, {}),
        ("llama", "even:linger", 0.3, {}),
        ("llama", "ada:linger", 40, {}),
        ("llama", "graphkv:linger", 40, {}),
        ("llama", "auto", 40, {"cache_bits": 8}),
        ("llama", "auto", 40, {"renumber": True, "chunk": 64}),
        ("gemma2", "auto", 40, {}),
        ("gpt_oss", "auto", 40, {}),
    ],
)
def test_a_late_cut_of_many_rows(family, policy, budget, mode):
    engine = PagedEngine(tiny(family), Policy.of(policy, budget, Mode(**mode)))
    assert_as_alone(engine, plain_rows(), passes=[len(LENGTHS)])


@pytest.mark.parametrize("policy", ["trail(window=4)", "tova", "h2o(window=4)", "cake(window=4)"])
def test_holding_many_rows(model, policy):
    engine = PagedEngine(model, Policy.of(policy, 40, Mode(hold=True)))
    assert_as_alone(engine, plain_rows((150, 97, 60)), passes=[3, 3], new=35)


def test_rows_with_other_policies_and_marks_share_the_pass(model):
    rows = [
        (150, 0, None, Marks()),
        (120, 1, Policy.of("even:linger", 50), Marks()),
        (130, 2, None, Marks((range(20, 26),))),
        (140, 3, Policy.of("auto", 64), Marks()),
    ]
    assert_as_alone(PagedEngine(model, Policy.of("auto", 40)), rows, passes=[4])


def test_a_subclass_of_linger_sees_one_sequence_at_a_time(model):
    heads = set()

    class Mine(kvsift.Linger):
        def score(self, layer):
            heads.add(len(layer.keys))
            return super().score(layer)

    answered(PagedEngine(model, Policy.of(Mine(), 40)), plain_rows())
    assert heads == {model.config.num_key_value_heads}


def test_short_of_memory_the_rows_take_turns(model, monkeypatch):
    monkeypatch.setattr(cut, "free_bytes", lambda _: 1)
    assert_as_alone(PagedEngine(model, Policy.of("auto", 40)), plain_rows((150, 97)), passes=[1, 1])


def test_a_row_whose_cut_fails_does_not_fail_the_others(model):
    class Failing(kvsift.Linger):
        def score(self, layer):
            return super().score(layer) - 9 * (layer.positions.max() > 150)

    engine = PagedEngine(model, Policy.of("auto", 40))
    prompt, params = tokens(150)[0].tolist(), SamplingParams(max_new_tokens=18)
    good, bad = (
        Request(Prompt(prompt), params, policy=p) for p in (None, Policy.of(Failing(), 40))
    )
    bad.fail = lambda _: setattr(bad, "cancelled", True)
    Scheduler(engine).run([bad, good])
    assert (len(bad.tokens), good.tokens) == (16, answered(engine, plain_rows([150]))[0][0])


@pytest.mark.parametrize("operators", [cuts.in_the_scheduler, cuts.under_sift])
def test_sixteen_rows_take_under_three_times_the_operators_of_one(model, operators):
    assert 0 < operators(model, 16) <= 3 * operators(model, 1)


@pytest.mark.compiles
@pytest.mark.parametrize("mode", [{}, {"hold": True}])
def test_warming_up_makes_a_cut(model, mode):
    options = DecodeOptions(compile=True)
    engine = PagedEngine(model, Policy.of("auto", 64, Mode(**mode)), options=options)
    with mock.patch.object(cut, "_cut_in_one_pass", wraps=cut._cut_in_one_pass) as in_one_pass:
        engine.warm_up()
    assert in_one_pass.call_count == 1
