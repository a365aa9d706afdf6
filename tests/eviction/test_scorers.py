"""What each method keeps, against plain loops over stock transformers' attention and keys."""

import itertools
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import rotate_half

import kvsift
from kvsift.engine import prompt as replay
from kvsift.eviction.shares import proportional_shares, round_keeping_total
from kvsift.text.prompts import Prompts
from support import formulas
from support.models import assert_equal, tiny, tokens, using
from support.oracle import attention_modules, cache_of, every_cut, masked_run, snapshot

N, BUDGET, WINDOW, LAYERS, HEADS = 48, 20, 4, 3, 2
EVERY_HEAD = list(itertools.product(range(LAYERS), range(HEADS)))


class Stock:
    """One prompt through the unmodified model, as lists."""

    def __init__(self, model):
        self.model, cache = model, DynamicCache()
        self.attentions = model(tokens(N), output_attentions=True, **using(cache)).attentions
        self.keys = [layer.keys[0].tolist() for layer in cache.layers]
        self.values = [layer.values[0].tolist() for layer in cache.layers]

    def group(self, layer, head):
        return self.attentions[layer][0].chunk(HEADS)[head].tolist()

    def kept(self, policy, budget=BUDGET):
        with kvsift.sift(self.model, policy, budget=budget) as cache:
            self.model(tokens(N), **using(cache))
        return [cache.kept_positions(layer).tolist() for layer in range(LAYERS)]


@pytest.fixture(scope="module")
def stock():
    return Stock(tiny("llama"))


# policy: (its scores for one head, window, sinks)
DEFINITIONS = {
    "snapkv(window=4)": (lambda s, i, h: formulas.snapkv(s.group(i, h), 4), 4, 0),
    "snapkv(window=6,kernel=3,pooling=max)": (
        lambda s, i, h: formulas.snapkv(s.group(i, h), 6, 3, "max"),
        6,
        0,
    ),
    "pyramidkv(window=4)": (lambda s, i, h: formulas.snapkv(s.group(i, h), 4), 4, 0),
    "h2o(window=4)": (lambda s, i, h: formulas.h2o(s.group(i, h)), 4, 0),
    "knorm": (lambda s, i, h: formulas.knorm(s.keys[i][h]), 0, 0),
    "cake(window=4)": (lambda s, i, h: formulas.cake(s.group(i, h), 4), 4, 0),
    "streaming": (lambda s, i, h: list(range(1, N + 1)), 0, 4),
    "tova": (lambda s, i, h: formulas.tova(s.attentions[i][0].tolist()), 1, 0),
    "keydiff": (lambda s, i, h: formulas.keydiff(s.keys[i][h]), 0, 0),
}


@pytest.mark.parametrize("base", DEFINITIONS)
@pytest.mark.parametrize("graph", [False, True])
def test_kept_tokens_follow_the_formula(stock, base, graph):
    define, window, sinks = DEFINITIONS[base]
    kept = stock.kept(f"graphkv(neighbours=3):{base}" if graph else base)
    assert sum(len(layer[0]) for layer in kept) == BUDGET * LAYERS
    for layer, head in EVERY_HEAD:
        scores, budget = define(stock, layer, head), len(kept[layer][head])
        if graph:
            keys, k = stock.keys[layer][head], 3 * (BUDGET if "cake" in base else budget) // 10
            free = range(sinks, N - window)
            scores = formulas.graphkv(
                scores, keys, keys, free, max(1, k), 3, "product", coefficient=0.1
            )
        assert kept[layer][head] == formulas.keep(scores, budget, window, sinks)


@pytest.mark.parametrize("base", [*DEFINITIONS, "random"])
def test_zero_rounds_and_no_signal_equal_the_base(stock, base):
    assert stock.kept(f"graphkv(rounds=0):{base}") == stock.kept(base)
    assert stock.kept(f"graphkv(signal=none):{base}") == stock.kept(base)
    assert stock.kept(f"graphkv(coefficient=1):{base}") != stock.kept(base)


@pytest.mark.parametrize("floor", [0, 0.2, 0.7, 1])
@pytest.mark.parametrize("wrapper", ["ada", "global"])
def test_heads_that_compete_keep_the_best_between_them(stock, wrapper, floor):
    scores = {lane: formulas.snapkv(stock.group(*lane), WINDOW) for lane in EVERY_HEAD}
    layers = [{lane: scores[lane] for lane in scores if lane[0] == at} for at in range(LAYERS)]
    expected = {}
    for rivals in layers if wrapper == "ada" else [scores]:
        expected |= formulas.keep_across(rivals, 14, WINDOW, floor)
    kept = stock.kept(f"{wrapper}(floor={floor}):snapkv(window=4)", 14)
    assert {(i, h): [at for at in kept[i][h] if at >= 0] for i, h in EVERY_HEAD} == expected
    assert (len({len(own) for own in expected.values()}) > 1) == (floor < 1)


def test_trail_follows_its_formula_also_across_an_earlier_cuts_gaps(model):
    ids, cuts = tokens(N + 30), []
    with kvsift.sift(model, "trail(window=4,half_life=5,strength=3)", budget=BUDGET) as cache:
        for start, stop in ((0, N), (N, N + 30)):
            model(ids[:, start:stop], **using(cache))
            attentions = masked_run(model, ids[:, :stop], cuts, output_attentions=True).attentions
            held = {(i, h): sorted(cuts[0][1][i][h]) if cuts else [] for i, h in EVERY_HEAD}
            held = {lane: [*own, *range(start, stop)] for lane, own in held.items()}
            scores = {
                (i, h): formulas.trail(attentions[i][0].chunk(HEADS)[h].tolist(), own, 4, 5, 3)
                for (i, h), own in held.items()
            }
            cuts.append(snapshot(model, cache, stop))
            for (i, h), slots in formulas.keep_across(scores, BUDGET, 4, 0).items():
                assert cuts[-1][1][i][h] == {held[i, h][slot] for slot in slots}


def test_expected_attention_follows_its_formula(stock):
    model, plain = tiny("llama"), []
    for attention in attention_modules(model):
        attention.q_proj.register_forward_hook(lambda _, __, out: plain.append(out[0, 4:]))
    model(tokens(N))
    cos, sin = (
        part[0].mean(0) for part in model.model.rotary_emb(plain[0], N + torch.arange(512)[None])
    )
    turn = (torch.eye(8) * cos + rotate_half(torch.eye(8)) * sin).T
    kept = stock.kept("expected-attention")
    for layer, head in EVERY_HEAD:
        keys, values = (torch.tensor(part[layer][head][4:]) for part in (stock.keys, stock.values))
        shares = []
        for queries in plain[layer].view(N - 4, HEADS, 4, 8)[:, head].unbind(1):
            mean, spread = turn @ queries.mean(0), turn @ queries.T.cov(correction=0) @ turn.T
            logits = torch.stack([mean @ k / 8**0.5 + k @ spread @ k / 16 for k in keys])
            shares.append(logits.softmax(0) * values.norm(dim=1))
        assert kept[layer][head] == formulas.keep([0] * 4 + sum(shares).tolist(), BUDGET, sinks=4)


@pytest.mark.parametrize(("policy", "size"), [("kvzip", 2048), ("kvzip", 20), ("recital", 20)])
def test_a_replay_keeps_what_it_attends_to_most(model, tokenizer, policy, size, monkeypatch):
    monkeypatch.setattr(replay, "REPLAY_TOKENS", size)
    text, prompts = "Quick zephyrs blow, vexing daft Jim & 12 dogs", Prompts(tokenizer)
    document = kvsift.Reader(model, tokenizer, policy, budget=BUDGET).read(text)
    ids, first = prompts.before_question(text), len(prompts.opening)
    scores = torch.zeros(LAYERS, HEADS, len(ids))
    for start in range(first, len(ids), size):
        cue = prompts.encode_within(replay.REPLAY_ALL)
        if start > first:
            cue = prompts.encode_within(replay.REPLAY_PART) + ids[start - 8 : start]
        whole = ids + cue + prompts.closing + ids[start : start + size]
        scored = [*range(first), *range(start, min(len(ids), start + size))]
        for layer, attention in enumerate(
            model(torch.tensor([whole]), output_attentions=True).attentions
        ):
            weights = attention[0, :, len(ids) :, [*scored, *range(len(ids), len(whole))]]
            weights = (weights / weights.sum(-1, keepdim=True)).unflatten(0, (HEADS, -1))
            most, known = weights.amax(dim=1)[..., : len(scored)], scores[layer][:, scored]
            summed = known + most.square().sum(dim=1)
            scores[layer][:, scored] = known.maximum(most.amax(1)) if policy == "kvzip" else summed
    scores[..., :4] = torch.inf
    if policy == "recital":
        scores[..., -4:] = torch.inf
    threshold = scores.flatten().topk(BUDGET * LAYERS * HEADS).values[-1]
    _, kept = snapshot(model, cache_of(document), len(ids))
    for layer, head in EVERY_HEAD:
        assert kept[layer][head] == set((scores[layer, head] >= threshold).nonzero()[:, 0].tolist())


@pytest.mark.parametrize("policy", ["keydiff", "expected-attention", "kvzip"])
def test_a_scorer_that_sees_no_question_still_keeps_a_later_one(model, tokenizer, policy):
    document = kvsift.Reader(model, tokenizer, policy, budget=80).read("Some long text. " * 9)
    with every_cut() as cuts:
        assert document.ask("Why?", max_new_tokens=1).kept_tokens == 80
    ((seen, kept),) = cuts
    question = set(range(document.stats().seen_tokens[0], seen))
    assert all(question < kept[layer][head] for layer, head in EVERY_HEAD)


def test_a_later_cut_remembers_what_the_replay_found(model, tokenizer):
    found = []

    class Noting(kvsift.KVzip):
        def score(self, layer):
            pairs = zip(layer.positions.tolist(), layer.replayed.tolist(), strict=True)
            found.append([dict(zip(*pair, strict=True)) for pair in pairs])
            return layer.replayed

    document = kvsift.Reader(model, tokenizer, Noting(), budget=40).read("Some long text. " * 9)
    document.ask("Why?", max_new_tokens=1)
    for layer, head in EVERY_HEAD:
        first, later = found[layer][head], found[LAYERS + layer][head]
        kept = later.keys() & first.keys()
        assert len(kept) >= 4
        assert {at: later[at] for at in kept} == {at: first[at] for at in kept}
        assert all(score > 0 for at, score in later.items() if at > max(first))


class Spy(kvsift.Scorer):
    window, needs = WINDOW, ("received", "queries")

    def __init__(self):
        self.layers = []

    def score(self, layer):
        self.layers.append(layer)
        return layer.received


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "mistral"])
def test_scorers_see_the_models_own_attention(family):
    stock, spy = Stock(tiny(family)), Spy()
    stock.kept(spy)
    assert len(spy.layers) == LAYERS
    for layer, attention in zip(spy.layers, stock.attentions, strict=True):
        grouped = attention[0].unflatten(0, (HEADS, -1))[..., layer.positions[0]]
        assert_equal(layer.attention, grouped[:, :, -WINDOW:])
        assert_equal(layer.received, grouped.sum(dim=2).mean(dim=1))


def test_scorers_see_each_groups_mean_query():
    model, spy, projected = tiny("gpt2"), Spy(), []
    with kvsift.sift(model, spy, budget=BUDGET) as cache:
        for attention in attention_modules(model):
            attention.c_attn.register_forward_hook(lambda _, __, out: projected.append(out))
        model(tokens(N), **using(cache))
    for layer, qkv in zip(spy.layers, projected, strict=True):
        assert_equal(layer.queries, qkv[0, :, :64].view(N, 8, 8).transpose(0, 1))


def test_a_later_turn_is_scored_by_its_own_queries_over_what_was_kept(model):
    ids, spy = tokens(N + 10), Spy()
    with kvsift.sift(model, spy, budget=BUDGET) as cache:
        model(ids[:, :N], **using(cache))
        cut = snapshot(model, cache, N)
        model(ids[:, N:], **using(cache))
    attentions = masked_run(model, ids, [cut], output_attentions=True).attentions
    for layer, attention in zip(spy.layers[LAYERS:], attentions, strict=True):
        received = attention[0, :, N:].sum(dim=1).view(HEADS, 4, -1).mean(dim=1)
        assert_equal(layer.received, received.gather(1, layer.positions.long()))


def test_a_sliding_layer_spends_its_budget_inside_the_window():
    kept = Stock(tiny("mistral")).kept("h2o(window=4)")
    assert all(len(head) == BUDGET and min(head) > N - 40 for layer in kept for head in layer)


def test_pyramid_falls_in_a_line_and_clamps_at_the_prompt():
    assert kvsift.PyramidKV().allocate(132, 5000, 3) == [32 + 195, 32 + 100, 32 + 5]
    assert kvsift.PyramidKV().allocate(132, 152, 3) == [32 + 120, 32 + 100, 32 + 80]
    assert kvsift.PyramidKV().allocate(132, 5000, 1) == [132]


@given(st.integers(32, 600), st.integers(1, 9000), st.integers(1, 80), st.floats(1, 50))
def test_pyramid_keeps_the_total_exact(budget, excess, layers, beta):
    plan = kvsift.PyramidKV(beta=beta).allocate(budget, budget + excess, layers)
    assert sum(plan) == budget * layers
    assert 32 <= min(plan) <= max(plan) <= budget + excess


@pytest.mark.parametrize(("tau1", "tau2"), [(1, 1), (0.5, 2)])
def test_cake_shares_the_budget_by_preference(stock, tau1, tau2):
    kept = stock.kept(kvsift.CAKE(window=WINDOW, tau1=tau1, tau2=tau2))
    wants = [formulas.cake_preference(a[0].tolist(), WINDOW, tau1, tau2) for a in stock.attentions]
    for layer, want in zip(kept, wants, strict=True):
        share = (BUDGET - WINDOW) * LAYERS * want / sum(wants)
        assert abs(len(layer[0]) - WINDOW - share) < 1


@given(
    st.integers(0, 300),
    st.lists(st.tuples(st.floats(0, 1e6), st.integers(0, 90)), min_size=2, max_size=9),
)
def test_the_cascade_never_drops_what_the_last_cut_wants(total, layers):
    weights, caps = zip(*layers, strict=True)
    shares = proportional_shares(total, weights, caps)
    earlier = proportional_shares(total, weights[:-1], caps[:-1])
    assert all(now <= before for now, before in zip(shares, earlier, strict=False))
    counts = round_keeping_total(shares)
    assert sum(counts) == min(total, sum(caps))
    assert all(abs(Fraction(n) - share) < 1 for n, share in zip(counts, shares, strict=True))
    assert all(n <= cap for n, cap in zip(counts, caps, strict=True))


def test_knorm_can_leave_the_first_layers_whole(stock):
    assert [len(layer[0]) for layer in stock.kept("knorm(skip_layers=2)")] == [N, N, BUDGET]


def test_random_follows_its_seed_and_leaves_torchs_alone(stock):
    state = torch.get_rng_state()
    kept = stock.kept("random")
    assert torch.equal(state, torch.get_rng_state())
    assert kept == stock.kept("random") != stock.kept("random(seed=1)")
    assert len({tuple(head) for layer in kept for head in layer}) == LAYERS * HEADS


def test_ties_go_to_the_earlier_token(stock):
    kept = stock.kept(lambda layer: torch.ones_like(layer.positions))
    assert kept == [[list(range(BUDGET))] * HEADS] * LAYERS


@pytest.mark.parametrize("graph", ["", "graphkv:"])
@pytest.mark.parametrize(
    ("base", "budget", "protected"),
    [(f"{name}(window=8)", 9, range(32, 40)) for name in ("snapkv", "pyramidkv", "h2o", "cake")]
    + [("streaming", 5, range(4))],
)
def test_window_and_sinks_stay_when_all_keys_are_identical(graph, base, budget, protected):
    model = tiny("gpt2").bfloat16()
    model.transformer.wpe.weight.zero_()
    with kvsift.sift(model, graph + base, budget=budget) as cache:
        model(torch.full((1, 40), 5), **using(cache))
    for layer in range(LAYERS):
        assert all(set(protected) <= set(head) for head in cache.kept_positions(layer).tolist())
    assert cache.stats().kept_tokens == (budget,)
