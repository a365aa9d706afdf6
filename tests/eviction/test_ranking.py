"""Selection with no wait for the device, against a stable sort."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kvsift.cache.layer import DenseKV
from kvsift.eviction.ranking import among_best, ranks_of, top, top_by_ranks
from kvsift.eviction.survivors import Survivors


def rows_of(*values):
    row = st.lists(st.sampled_from(values), min_size=6, max_size=6)
    return st.lists(row, min_size=2, max_size=2).map(torch.tensor)


SCORES = rows_of(0.0, -0.0, 1e-42, 0.5, 0.5000001, 3e38)


def stable_order(scores):
    return scores.argsort(dim=-1, descending=True, stable=True)


@given(SCORES, st.integers(1, 7))
def test_the_best_are_those_of_a_stable_sort(scores, count):
    expected = torch.zeros(2, 6, dtype=torch.bool).scatter(1, stable_order(scores)[:, :count], True)
    assert torch.equal(among_best(ranks_of(scores), count), expected)


@given(rows_of(-torch.inf, -2.0, -0.5, -0.0, 0.0, 0.5, 1.0), st.integers(1, 5))
def test_the_top_of_signed_values(values, count):
    expected = stable_order(values)[:, :count]
    assert torch.equal(top_by_ranks(values, count)[1], expected)
    assert torch.equal(top(values, count)[1].sort().values, expected.sort().values)


@given(st.lists(SCORES, min_size=1, max_size=4), st.integers(1, 50))
def test_survivors_are_the_best_of_all_layers_with_their_own_keys(layers, capacity):
    survivors = Survivors([capacity], 1, 1, like=layers[0])
    for scores in layers:
        index = survivors.offered + torch.arange(12, dtype=torch.int32).view(2, 6)
        kv = DenseKV(index[..., None].float(), -index[..., None].float(), index)
        survivors.offer(kv, ranks_of(scores.flatten(), survivors.offered).view_as(scores))
    kept = survivors.layers(survivors.counts().tolist())
    expected = stable_order(torch.cat(layers).flatten())[:capacity].sort().values
    keys, values, positions = (torch.cat([own.slots[at] for own in kept]) for at in range(3))
    assert positions.tolist() == keys.flatten().tolist() == expected.tolist()
    assert torch.equal(values, -keys)
    counts = (expected // 6).bincount(minlength=2 * len(layers)).tolist()
    assert [count for own in kept for count in own.counts] == counts
