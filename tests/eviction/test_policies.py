"""Naming a policy and a budget, and bringing one's own scorer."""

import pytest
import torch

import kvsift
from kvsift import CAKE, GraphKV, KvsiftError, SnapKV
from kvsift.evaluate.settings import with_bases
from kvsift.eviction.in_place import splits_heads
from kvsift.eviction.names import parse_policy, policy_text
from kvsift.eviction.options import Budget
from kvsift.eviction.policy import Policy
from support.models import tokens, using

OWN_SCORERS = """
import kvsift

def value_norm(layer):
    return layer.values.norm(dim=-1)

class Oldest(kvsift.Scorer):
    def __init__(self, window):
        self.window = window

    def score(self, layer):
        return 1 / (1 + layer.positions)

def inverted(layer, scores, power=1):
    return scores ** -power

def zeroed(layer, scores):
    return scores.zero_()

def by_received(layer, scores):
    return layer.received

by_received.needs = ("received",)
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "own_scorers.py").write_text(OWN_SCORERS)
    about = tmp_path / "own_scorers-1.0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: own-scorers\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(
        "[kvsift.scorers]\noldest = own_scorers:Oldest\n"
        "[kvsift.refinements]\ninverted = own_scorers:inverted\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def kept(model, policy, budget=6):
    with kvsift.sift(model, policy, budget=budget) as cache:
        model(tokens(40), **using(cache))
    return cache.kept_positions(1).tolist()


@pytest.mark.parametrize(
    ("text", "scorer"),
    [
        ("full", None),
        (" SnapKV ", SnapKV()),
        ("graphkv:cake(gamma=0.5)", GraphKV(CAKE(gamma=0.5))),
        (
            "graphkv(sources=12, clip=true, similarity=vv):snapkv(window=64,pooling='max')",
            GraphKV(SnapKV(window=64, pooling="max"), sources=12, clip=True, similarity="vv"),
        ),
    ],
)
def test_text_names_a_scorer(text, scorer):
    assert parse_policy(text) == scorer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("snpkv", "Did you mean 'snapkv'"),
        ("graphkv:h20", "Did you mean 'h2o'"),
        ("grapkv:snapkv", "Did you mean 'graphkv:snapkv'"),
        ("graphkv(neighbors=2):snapkv", "Did you mean 'neighbours'"),
        ("graphkv(signal=decai):snapkv", "Did you mean 'decay'"),
        ("graphkv(rounds=-1):snapkv", "rounds must be"),
        ("graphkv(sources=1.5):snapkv", "sources must be"),
        ("graphkv(clip=maybe):snapkv", "clip must be"),
        ("graphkv", "needs a scorer"),
        ("graphkv:full", "needs a scorer"),
        ("snapkv(window=big)", "window must be"),
        ("snapkv(window)", "window=VALUE"),
        ("snapkv(kernel=3,kernel=5)", "once"),
        ("snapkv(kernel=4)", "odd"),
        ("cake(gamma=nan)", "gamma must be"),
        ("snapkv(window=4", "Cannot read"),
        ("", "Cannot read"),
        ("no_such_module:scorer", "No module named"),
        ("math:pi", "not a scorer"),
        ("oldest", "missing a required argument: 'window'"),
        ("own_scorers:value_norm(p=1)", "There are none"),
        ("graphkv(coefficient=0):snapkv", "coefficient must be"),
        ("own_scorers:value_norm:snapkv", "value_norm is not a refinement"),
        ("math:pi:snapkv", "not a refinement"),
        ("inverted(powr=2):snapkv", "Did you mean 'power'"),
        ("inverted:full", "needs a scorer"),
        ("own_scorers:missing:snapkv", "Cannot load the refinement"),
    ],
)
def test_a_bad_policy_names_its_fault(text, message, plugin):
    with pytest.raises(KvsiftError, match=message):
        parse_policy(text)


@pytest.mark.parametrize(
    ("budget", "count"),
    [
        (512, 512),
        ("1", 1),
        (1.0, 1000),
        (0.29, 290),
        ("12.5%", 125),
        ("1MiB", 4096),
        ("1.5 kb", 5),
        (1e-05, 0),
    ],
)
def test_budgets(budget, count):
    assert Budget.parse(budget).tokens(length=1000, bytes_per_token=256) == count


@pytest.mark.parametrize(
    "budget", [0, -4, 1.5, "120%", "lots", "4k", "1,024", True, float("nan"), ""]
)
def test_bad_budgets(budget):
    with pytest.raises(KvsiftError, match="The budget"):
        Budget.parse(budget)


@pytest.mark.parametrize(
    "text",
    ["graphkv:snapkv", "even:graphkv(rounds=2):h2o", "graphkv(combine=sum,coefficient=0.1):knorm"],
)
def test_a_policys_short_text_and_its_whole_text_both_name_it(text):
    scorer = parse_policy(text)
    assert policy_text(scorer, spells_defaults=False) == text
    assert parse_policy(policy_text(scorer)) == scorer


def test_a_refinements_base_keeps_the_wrappers_around_it():
    assert with_bases(["even:graphkv(rounds=2):auto,ada:h2o"]) == [
        "even:auto",
        "even:graphkv(rounds=2):auto",
        "ada:h2o",
    ]


def test_a_budget_below_the_window_is_refused_in_tokens_and_in_bytes(model):
    with pytest.raises(KvsiftError, match="31 tokens is below the 32"):
        Policy.of("graphkv:snapkv", 31)
    with pytest.raises(KvsiftError, match=r"2 tokens \(1,024 bytes at 384 a token\) is below"):
        kept(model, "snapkv", "1KiB")


def test_an_own_scorer_by_entry_point_import_path_or_object(model, plugin):
    import own_scorers

    for policy in ("oldest(window=2)", "own_scorers.Oldest(window=2)", own_scorers.Oldest(2)):
        assert kept(model, policy) == [[0, 1, 2, 3, 38, 39]] * 2
    refined = kept(model, "graphkv(neighbours=20):own_scorers:value_norm")
    assert refined == kept(model, GraphKV(own_scorers.value_norm, neighbours=20))
    assert refined != kept(model, own_scorers.value_norm)


def test_an_own_refinement_by_entry_point_import_path_or_object(model, plugin):
    import own_scorers

    newest = [list(range(34, 40))] * 2
    for policy in (
        "inverted:oldest(window=2)",
        "own_scorers:inverted(power=2):own_scorers:Oldest(window=2)",
        kvsift.Refined(own_scorers.Oldest(2), own_scorers.inverted),
    ):
        assert kept(model, policy) == newest
    assert kept(model, "inverted(power=-1):oldest(window=2)") == [[0, 1, 2, 3, 38, 39]] * 2
    assert kept(model, "own_scorers:by_received:snapkv(window=2)") == kept(model, "h2o(window=2)")
    assert kept(model, "own_scorers:by_received:own_scorers:zeroed:h2o(window=2)") == kept(
        model, "h2o(window=2)"
    )
    with pytest.raises(KvsiftError, match="<lambda> gave a negative"):
        kept(model, kvsift.Refined(SnapKV(window=2), lambda _, scores: -scores))


@pytest.mark.parametrize(
    "text", ["own_scorers:value_norm", "graphkv:own_scorers:value_norm", "inverted:knorm"]
)
def test_own_functions_see_all_of_a_layers_heads_at_once(text, plugin):
    assert splits_heads(parse_policy("graphkv:knorm"))
    assert not splits_heads(parse_policy(text))


@pytest.mark.parametrize(
    ("scorer", "message"),
    [
        (lambda layer: -layer.keys.norm(dim=-1), "negative"),
        (lambda layer: layer.positions * torch.nan, "non-finite"),
        (lambda layer: layer.keys, r"must return \[heads, tokens\] = \[2, 40\]"),
        (lambda layer: layer.attention, "must set a window"),
        (lambda layer: layer.received, "must set needs"),
    ],
)
def test_a_scorer_is_held_to_its_contract(model, scorer, message):
    with pytest.raises(KvsiftError, match=message):
        kept(model, GraphKV(scorer))
