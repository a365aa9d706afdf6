"""`linger` cuts a prompt twice: to a few budgets, and then by the answer's own queries."""

from itertools import chain

import pytest
import torch

import kvsift
from kvsift import Reader
from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import copying, unrotated_keys
from kvsift.paged.engine import PagedEngine
from support.models import assert_equal, generate, padded, tiny, tokens, using
from support.oracle import every_cut, masked_logits, renumbered_logits

SLACK, STEPS = Policy.of("linger", 40).late_cut
TEXT = " ".join(map(str, range(100)))
PER_TOKEN = 384


def kept_at(cuts):
    """Each cut's tokens seen, and those kept per head."""
    return [(seen, sum(len(head) for layer in kept for head in layer) / 6) for seen, kept in cuts]


def run(model, inputs, new, **options):
    with kvsift.sift(model, "linger", budget=40, **options) as cache, every_cut() as cuts:
        return *generate(model, inputs, cache, new), cache, cuts


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("mode", [{}, {"chunk": 70, "hold": True}])
def test_it_equals_the_oracle(family, mode):
    model = tiny(family)
    sequence, logits, _, cuts = run(model, tokens(250), 30, **mode)
    assert_equal(logits, masked_logits(model, sequence[:, :-1], cuts)[:, 249:])
    assert 250 + STEPS in dict(cuts)


def test_renumbered_it_equals_attention_with_the_gaps_closed(model):
    sequence, logits, _, cuts = run(model, tokens(200), 20, renumber=True, chunk=70)
    assert_equal(logits, renumbered_logits(model, sequence[:, :-1], cuts)[:, 199:])


@pytest.mark.parametrize("new", [2, 5, STEPS + 1, 30])
def test_the_budget_is_reached_by_the_16th_token_or_the_answers_end(model, new):
    _, _, cache, cuts = run(model, tokens(250), new)
    fed = min(new - 1, STEPS)
    assert STEPS < 16
    assert kept_at(cuts) == [(250, SLACK * 40), (250 + fed, 40 + fed)]
    assert cache.stats().kept_tokens == (40 + new - 1,)


def test_an_answer_that_stops_at_its_first_token_ends_cut(model):
    first = int(model(tokens(250)).logits[0, -1].argmax())
    with kvsift.sift(model, "linger", budget=40) as cache, every_cut() as cuts:
        generate(model, tokens(250), cache, eos_token_id=first)
        logits = model(tokens(1), **using(cache)).logits
    assert kept_at(cuts) == [(250, SLACK * 40), (250, 40)]
    fed = torch.cat([tokens(250), tokens(1)], dim=1)
    assert_equal(logits, masked_logits(model, fed, cuts)[:, 250:])


@pytest.mark.parametrize("mode", [{}, {"chunk": 70}])
def test_a_direct_call_ends_cut(model, mode):
    with kvsift.sift(model, "linger", budget=40, **mode) as cache:
        model(tokens(250), **using(cache))
    assert cache.stats().kept_tokens == (40,)


def test_each_row_of_a_batch_equals_its_solo_run(model):
    rows = [tokens(5), tokens(60, 1), tokens(250, 2)]
    together = run(model, padded(rows), 20)[1]
    for row, logits in zip(rows, together, strict=True):
        assert_equal(logits[None], run(model, row, 20)[1])


def test_under_sift_a_later_turn_equals_a_fresh_one(model):
    history, _, cache, _ = run(model, tokens(250), 20)
    history = torch.cat([history, tokens(9, 1)], dim=1)
    with kvsift.sift(model, cache):
        assert_equal(generate(model, history, cache, 20)[1], run(model, history, 20)[1])


def test_fidelity_is_measured_through_the_late_cut(model):
    sequence, logits, _, _ = run(model, tokens(250), 25)
    engine = PagedEngine(model, Policy.of("linger", 40))
    ((prompt, *_),) = engine.extend([Extension(Prompt(tokens(250)[0].tolist()), answer_tokens=9)])
    assert_equal(engine.logits_after(prompt, sequence[0, 250:-1].tolist()), logits[0, 1:])


def test_an_answer_states_what_it_kept_and_what_it_held(model, tokenizer):
    late, early = (
        Reader(model, tokenizer, own, budget=40).ask(TEXT, "Why?", max_new_tokens=4)
        for own in ("linger", "trail")
    )
    assert (late.kept_tokens, late.cache_bytes) == (early.kept_tokens, early.cache_bytes)
    assert (late.held_bytes, early.held_bytes) == (SLACK * 40 * PER_TOKEN, 40 * PER_TOKEN)


@pytest.mark.parametrize("reuse", ["wide", "cut", "none"])
def test_a_chats_next_turn_continues_what_reuse_names(model, tokenizer, reuse):
    letters = tokenizer.convert_tokens_to_ids(list("abcdefgh"))
    model.lm_head.weight[letters] *= 30  # So that an answer is text, and its tokens come back.
    chat = Reader(model, tokenizer, "linger", budget=40).chat(reuse=reuse)
    with every_cut() as cuts:
        chat.ask(TEXT, max_new_tokens=3)
        assert chat.stats().kept_tokens == (42,)
        second = chat.ask("Why?", max_new_tokens=9)
    wide, narrow, again, _ = cuts
    held = [head - set(range(wide[0], again[0])) for head in chain(*again[1])]
    sources = [all(map(set.issubset, held, chain(*own[1]))) for own in (wide, narrow)]
    assert sources == [reuse == "cut"] * 2
    earlier = [wide, narrow] if reuse == "cut" else []
    ids = torch.tensor([chat._sequences[0].ids])
    expected = masked_logits(model, ids, [*earlier, again])[0, second.read_tokens - 1 :]
    assert list(second.token_ids) == expected.argmax(dim=-1).tolist()


def test_a_heads_copying_is_its_attention_to_the_first_of_two_copies(model):
    fed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0]))
    found = [spec.copying() for spec in PagedEngine(model, Policy.of("linger", 40)).specs]
    _, _, ids = fed  # The probe's two, and one measurement for all the layers.
    assert torch.equal(ids[0, 1:97], ids[0, 97:])
    for own, weights in zip(found, model(ids, output_attentions=True).attentions, strict=True):
        assert_equal(own, weights[0, :, 98:, 4:97].reshape(2, -1, 93).amax(dim=1).mean(dim=1))


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # The second rotates nothing.
@pytest.mark.parametrize("length", [100, 2200])  # A long layer is unrotated in blocks.
def test_unrotated_keys_are_a_copy_that_a_scorer_may_change(family, length):
    model, found = tiny(family, max_position_embeddings=4096), []

    class Spy(kvsift.Linger):
        def score(self, layer):
            before, scores = layer.keys.clone(), super().score(layer)
            assert torch.equal(layer.keys, before)
            found.append(unrotated_keys(layer))
            return scores

    ids = tokens(length)
    with kvsift.sift(model, Spy(), budget=40) as cache:
        model(ids, **using(cache))
    at_zero = torch.zeros_like(ids) if family == "llama" else None
    expected = model(ids, position_ids=at_zero, use_cache=True).past_key_values.layers[0].keys[0]
    torch.testing.assert_close(found[0], expected, atol=1e-3, rtol=1e-3)


def test_its_score_is_trails_plus_each_unrotated_keys_oddness_in_the_heads_that_copy(model):
    layers, keys = [], []

    class Spy(kvsift.Linger):
        def score(self, layer):
            layers.append((super().score(layer), kvsift.Trail().score(layer), copying(layer)))
            return layers[-1][0]

    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *call: keys.append(call[2]))
    with kvsift.sift(model, Spy(), budget=40) as cache:
        model(tokens(100), **using(cache))
    plain = next(own for own in keys if own.shape[1] == 100)[0, :68].view(68, 2, 8)
    for head, (ours, trail, copies) in enumerate(zip(*layers[0], strict=True)):
        unit = torch.nn.functional.normalize(plain[:, head], dim=-1)
        likeness = unit @ unit.mean(dim=0)
        oddness = 1 - (likeness[None] < likeness[:, None]).sum(dim=1) / 100
        assert_equal(ours[:68], trail[:68] + 0.05 * copies**0.5 * oddness**4)
