import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvsift import GraphKV, Layer
from kvsift.eviction import graphkv
from support import formulas
from support.watch import Operations


def layer_of(keys, budget, values=None, queries=None, free=None):
    heads, n, _ = keys.shape
    candidates = torch.zeros(heads, n, dtype=torch.bool)
    candidates[:, list(range(n) if free is None else free)] = True
    return Layer(
        index=0,
        budget=budget,
        keys=keys,
        values=keys if values is None else values,
        positions=torch.arange(n).expand(heads, n),
        candidates=candidates,
        _needed={"queries": queries},
    )


def test_the_papers_worked_example():
    keys = torch.tensor([[[e, math.sqrt(1 - e * e)] for e in (1, 0.9, 0.1, 0)]])
    base = torch.tensor([[1, 0.9, 0.7, 0.6]])
    scores = (
        GraphKV(lambda _: base, neighbours=2, combine="product")
        .score(layer_of(keys, budget=2))[0]
        .tolist()
    )
    assert scores == pytest.approx([1, 0.09, 0.63, 0.6], abs=1e-6)
    assert formulas.keep(scores, 2) == [0, 2]


def test_the_papers_figure_3():
    # Each token's cosine with the sources, which are the 4th and the 7th.
    cosines = [(0, 0), (0, 0), (0, 0.7), (1, 0), (0.4, 0), (0.5, 0.6), (0, 1)]
    keys = torch.tensor([[[a, b, math.sqrt(1 - a * a - b * b)] for a, b in cosines]])
    base = torch.tensor([[0.1, 0.6, 0.3, 1.2, 0.3, 0.7, 1.1]])
    scorer = GraphKV(lambda _: base, sources=2, neighbours=2, spare_sources=True, combine="sum")
    scores = scorer.score(layer_of(keys, budget=3))[0].tolist()
    assert scores == pytest.approx([0.1, 0.6, 0.09, 1.2, 0.18, 0, 1.1], abs=1e-6)  # 0 for -0.07.
    assert formulas.keep(scores, 3) == [1, 3, 6]


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"combine": "overwrite"}, 1 - 0.8),
        ({"combine": "product"}, (1 - 0.6) * (1 - 0.8)),
        ({"coefficient": 0.5}, (1 - 0.3) * (1 - 0.4)),
        ({}, (1 - 0.06) * (1 - 0.08)),
    ],
)
def test_the_readings_of_a_token_that_two_sources_reach(options, factor):
    # The first token is the weaker source, so it sends last.
    keys, base = torch.tensor([[[0, 1], [1, 0], [0.6, 0.8]]]), torch.tensor([[2, 3, 1.0]])
    scores = GraphKV(lambda _: base, sources=2, neighbours=1, **options).score(layer_of(keys, 2))
    assert scores[0].tolist() == pytest.approx([2, 3, factor])


def test_spared_sources_do_not_silence_each_other():
    assert silenced(9, 2, sources=3) == [0, 1]
    assert silenced(9, 2, sources=3, spare_sources=True) == [3]


@pytest.mark.parametrize("similarity", ["kk", "qq", "qk", "kv", "vv"])
@pytest.mark.parametrize("signal", ["decay", "enhance", "evict", "none"])
@given(
    seed=st.integers(0, 999),
    n=st.integers(4, 16),
    k=st.integers(1, 18),
    m=st.integers(1, 18),
    rounds=st.integers(0, 3),
    clip=st.booleans(),
    combine=st.sampled_from(["overwrite", "product", "sum"]),
    coefficient=st.sampled_from([1, 0.3]),
    block=st.sampled_from([1, 70, 2**22]),
)
def test_every_option_follows_the_formula(
    similarity, signal, seed, n, k, m, rounds, clip, combine, coefficient, block
):
    generator = torch.Generator().manual_seed(seed)
    vectors = dict(zip("kvq", torch.randn(3, 2, n, 6, generator=generator), strict=True))
    base, free = torch.rand(2, n, generator=generator), range(1, n - 2)
    options = {"rounds": rounds, "signal": signal, "clip": clip}
    options |= {"combine": combine, "coefficient": coefficient}
    scorer = GraphKV(lambda _: base, sources=k, neighbours=m, similarity=similarity, **options)
    with mock.patch.object(graphkv, "_COSINES_PER_BLOCK", block):
        scores = scorer.score(layer_of(vectors["k"], 8, vectors["v"], vectors["q"], free))
    for head in range(2):
        senders, receivers = (vectors[letter][head].tolist() for letter in similarity)
        expected = formulas.graphkv(base[head].tolist(), senders, receivers, free, k, m, **options)
        assert scores[head].tolist() == pytest.approx(expected, rel=1e-3, abs=1e-6)


def silenced(n, budget, **options):
    """With identical keys and falling scores: the tokens that some source reached."""
    scorer = GraphKV(lambda _: torch.arange(n, 0, -1)[None], signal="evict", **options)
    return (scorer.score(layer_of(torch.ones(1, n, 4), budget))[0] == 0).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("n", "cap", "m"), [(50, 8, 1), (2999, 8, 2), (9500, 8, 8), (5000, 3, 3)])
def test_adaptive_neighbours_are_one_per_thousand_and_ties_go_to_the_earlier(n, cap, m):
    assert silenced(n, 2, max_neighbours=cap) == list(range(1, m + 1))


@pytest.mark.parametrize(("share", "budget", "k"), [(0.3, 10, 3), (0.29, 100, 29), (0.3, 2, 1)])
def test_sources_are_a_share_of_the_budget(share, budget, k):
    # Every source reaches the last token, which is the only one at all like it.
    keys = torch.cat([torch.eye(120), torch.ones(1, 120)])[None]
    scorer = GraphKV(lambda _: torch.ones(1, 121), sources=share, signal="enhance", coefficient=1)
    score = scorer.score(layer_of(keys, budget))[0, -1]
    assert score == pytest.approx((1 + 120**-0.5) ** k, rel=1e-4)


def test_scores_stay_finite_when_hundreds_of_sources_enhance_one_token():
    scorer = GraphKV(lambda _: torch.ones(1, 400), sources=400, signal="enhance", coefficient=1)
    assert scorer.score(layer_of(torch.ones(1, 400, 4), 400)).isfinite().all()


def test_a_large_fraction_never_holds_sources_by_tokens():
    n = 12_000
    layer = layer_of(torch.randn(1, n, 4), budget=n // 2)
    with Operations() as operations:
        GraphKV(lambda _: torch.ones(1, n), sources=1.0).score(layer)
    assert operations.largest < 4 * n * (n // 2) / 10
