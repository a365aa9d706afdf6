"""Unequal heads, chunks, holding the budget and renumbering, each against its oracle."""

import pytest
import torch

import kvsift
from kvsift.evaluate.timing import peak_bytes
from support.models import FAMILIES, assert_equal, generate, padded, tiny, tokens, using
from support.oracle import (
    cache_of,
    every_cut,
    first_sequence,
    masked_logits,
    masked_run,
    renumbered_logits,
)
from support.watch import float_bytes_reachable_from

PER_TOKEN = 2 * 3 * 2 * 8 * 4  # keys and values x layers x KV heads x dim x float32
SNAP = "snapkv(window=4)"
MODES = {
    "ada": (f"ada:{SNAP}", {}),
    "global": ("graphkv:trail(window=4)", {}),
    "chunk": (f"graphkv(similarity=qq):{SNAP}", {"chunk": 20}),
    "hold": ("cake(window=4)", {"hold": True}),
    "all": ("global:h2o(window=4)", {"chunk": 20, "hold": True}),
}
INEXACT = {
    "renumber": ("trail(window=4)", {"renumber": True, "chunk": 20, "hold": True}),
    "8 bits": (f"ada:{SNAP}", {"cache_bits": 8, "chunk": 20, "hold": True}),
}
EVERY_MODE = MODES | INEXACT
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def run(model, inputs, policy, mode, new=14, budget=16, **options):
    with kvsift.sift(model, policy, budget=budget, **mode) as cache:
        return *generate(model, inputs, cache, new, **options), cache


def assert_same(name, actual, expected):
    if name == "8 bits":  # A rounding error can tip a number over to the next code.
        torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)
    else:
        assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [(f, name) for f in ("llama", "gemma2", "gpt_oss") for name in MODES if name != "all"]
    + [(family, "all") for family in FAMILIES],
)
def test_each_mode_equals_the_oracle(family, name):
    model = tiny(family)
    with every_cut() as cuts:
        sequence, logits, _ = run(model, tokens(130), *MODES[name])
    assert_equal(logits, masked_logits(model, sequence[:, :-1], cuts)[:, 129:])
    assert any(seen < 130 for seen, _ in cuts) == ("chunk" in MODES[name][1])
    assert any(seen > 130 for seen, _ in cuts) == ("hold" in MODES[name][1])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_the_torch_backend_equals_the_oracle_too(family, torch_backend):
    test_each_mode_equals_the_oracle(family, "all")


@pytest.mark.parametrize("name", EVERY_MODE)
def test_each_row_of_a_batch_equals_its_solo_run(model, name):
    rows = [tokens(5), tokens(40, 1), tokens(130, 2)]
    _, together, _ = run(model, padded(rows), *EVERY_MODE[name])
    for row, logits in zip(rows, together, strict=True):
        assert_same(name, logits[None], run(model, row, *EVERY_MODE[name])[1])


@pytest.mark.parametrize("name", EVERY_MODE)
def test_a_beam_has_the_logits_of_its_own_tokens_decoded_alone(model, name):
    policy, mode = EVERY_MODE[name]
    options = {"num_beams": 3, "num_return_sequences": 3, "output_scores": True}
    with kvsift.sift(model, policy, budget=16, **mode) as cache:
        found = model.generate(
            tokens(100), **using(cache), max_new_tokens=10, return_dict_in_generate=True, **options
        )
    for sequence, score in zip(found.sequences[:, None], found.sequences_scores, strict=True):
        with kvsift.sift(model, policy, budget=16, **mode) as cache:
            calls = sequence[:, :-1].split([100, *[1] * 9], dim=1)
            logits = torch.stack([model(ids, **using(cache)).logits[0, -1] for ids in calls])
        assert_same(name, logits.log_softmax(-1)[range(10), sequence[0, 100:]].mean(), score)


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "ada"), ("qwen2", "all"), ("llama", "8 bits")]
)
def test_long_lanes_decode_as_short_ones_do(family, name, monkeypatch, torch_backend):
    def logits():
        return run(tiny(family), tokens(130), *EVERY_MODE[name], new=40, num_beams=2)[1]

    in_pages = logits()
    monkeypatch.setattr("kvsift.attention.torch_decode._SLOTS_WORTH_A_CALL", 0)
    assert_same(name, logits(), in_pages)


@pytest.mark.parametrize("name", ["global", "renumber", "8 bits"])
def test_the_compiled_step_holds_in_each_mode(model, name, traced_only):
    policy, mode = EVERY_MODE[name]
    _, compiled, cache = run(model, tokens(130), policy, mode | {"compile": True})
    assert cache.stats().compiled
    assert_same(name, compiled, run(model, tokens(130), policy, mode)[1])


@pytest.mark.parametrize("policy", ["ada:snapkv", "global:snapkv", "ada:pyramidkv"])
def test_unequal_heads_really_hold_only_the_budget(model, policy):
    with kvsift.sift(model, policy, budget=64) as cache:
        model(tokens(250), **using(cache))
    assert any((cache.kept_positions(layer) == -1).any() for layer in range(3))
    assert float_bytes_reachable_from(cache) == cache.stats().cache_bytes < (64 + 16) * PER_TOKEN
    assert first_sequence(cache).kv.token_bytes == 64 * PER_TOKEN


@pytest.mark.parametrize("policy", ["snapkv", "global:snapkv", "knorm"])
def test_a_long_answer_holds_the_budget_and_is_cut_only_now_and_then(model, policy):
    held, token = [], tokens(10)
    with kvsift.sift(model, policy, budget=64, hold=True) as cache, every_cut() as cuts:
        for _ in range(200):
            token = model(token, **using(cache)).logits[:, -1:].argmax(dim=-1)
            held.append(cache.stats())
    assert max(stats.kept_tokens[0] for stats in held) == 64
    assert max(stats.cache_bytes for stats in held) <= (64 + 30) * PER_TOKEN
    assert [seen for seen, _ in cuts] == [10, *range(64, 209, 16)]


def test_a_chat_holds_the_budget(model, tokenizer):
    chat = kvsift.Reader(model, tokenizer, budget=64, hold=True).chat()
    for message in ("Tell me a long story.", "And another."):
        assert len(chat.ask(message, max_new_tokens=70).token_ids) == 70
        assert chat.stats().kept_tokens[0] <= 64


class Spy(kvsift.Scorer):
    window = 4

    def __init__(self):
        self.layers = []

    def score(self, layer):
        self.layers.append(layer)
        return layer.attention.sum(dim=(1, 2))


def test_the_question_guides_each_chunk_and_a_bare_document_has_no_guide(model, tokenizer):
    spy, text = Spy(), "A text that is longer than a chunk of it. " * 3
    reader = kvsift.Reader(model, tokenizer, spy, budget=16, chunk=50)
    ids = reader._pipeline.prompts.question(text, "Why?")
    question = ids[-len("Why?") - len(reader._pipeline.prompts.closing) :]
    for read, guide in [
        (lambda: reader.ask(text, "Why?", max_new_tokens=1), question),
        (lambda: reader.read(text), []),
    ]:
        spy.layers.clear()
        read()
        stock = masked_run(model, torch.tensor([ids[:50] + guide]), [], output_attentions=True)
        for layer, attention in zip(spy.layers[:3], stock.attentions, strict=True):
            assert_equal(layer.attention.flatten(0, 1), attention[0, :, -4:, :50])


@pytest.mark.parametrize(
    ("family", "policy", "renumber"),
    [("llama", "kvzip", False), ("gemma2", "recital", False), ("llama", "recital", True)],
)
def test_replaying_each_chunk_leaves_no_trace(tokenizer, family, policy, renumber):
    model, text = tiny(family), "A text that is longer than a chunk of it. " * 4
    reader = kvsift.Reader(model, tokenizer, policy, budget=60, chunk=40, renumber=renumber)
    with every_cut() as cuts:
        cache = cache_of(reader.read(text))
    ids = torch.tensor([[*first_sequence(cache).ids, 9]])
    with kvsift.sift(model, cache):
        logits = model(ids[:, -1:], **using(cache)).logits
    oracle = renumbered_logits if renumber else masked_logits
    assert_equal(logits, oracle(model, ids, cuts)[:, -1:])
    assert [seen for seen, _ in cuts] == [40, 80, 120, 160, ids.shape[1] - 1]


class FavoursOneHead(kvsift.Scorer):
    def score(self, layer):
        scores = layer.values.norm(dim=-1)
        scores[0] += 1000 * (layer.index == 0)
        return scores

    def allocate(self, budget, tokens, layers):
        return [3 * budget - 2, 1, 1]


@pytest.mark.parametrize(
    ("policy", "options", "longest"),
    [
        (kvsift.Global(FavoursOneHead()), {"budget": 16, "chunk": 20}, 80),
        (kvsift.Global(FavoursOneHead()), {"budget": 40, "chunk": 20, "renumber": True}, 54),
        (FavoursOneHead(), {"budget": 40, "chunk": 20, "renumber": True}, 54),
    ],
)
def test_in_chunks_no_head_outgrows_four_budgets_or_the_context(policy, options, longest):
    model = tiny("llama", max_position_embeddings=330)
    with kvsift.sift(model, policy, **options) as cache, every_cut() as cuts:
        logits = generate(model, tokens(200), cache, 1)[1]
    assert cache.kept_positions(0).shape[1] == longest
    oracle = renumbered_logits if "renumber" in options else masked_logits
    assert_equal(logits, oracle(model, tokens(200), cuts)[:, -1:])


def test_chunks_of_a_real_size_equal_the_oracle(model):
    with every_cut() as cuts:
        sequence, logits, _ = run(model, tokens(700), "auto", {"chunk": 230}, new=2, budget=48)
    assert_equal(logits, masked_logits(model, sequence[:, :-1], cuts)[:, 699:])


def test_a_direct_call_in_chunks_gives_every_tokens_output(model):
    with kvsift.sift(model, SNAP, budget=16, chunk=20) as cache, every_cut() as cuts:
        output = model(tokens(130), output_hidden_states=True, **using(cache))
    expected = masked_run(model, tokens(130), cuts, output_hidden_states=True)
    assert_equal(output.logits, expected.logits)
    assert_equal(output.hidden_states, expected.hidden_states)


def test_in_chunks_the_peak_does_not_grow_with_the_prompt(model):
    def peak(n, **mode):
        with kvsift.sift(model, "snapkv", budget=64, **mode) as cache:
            ids = tokens(n)
            return peak_bytes(ids.device, lambda: model(ids, logits_to_keep=1, **using(cache)))

    assert peak(1000, chunk=64) < 1.1 * peak(300, chunk=64) < peak(1000) / 3


@pytest.mark.parametrize("policy", [SNAP, f"global:{SNAP}", "pyramidkv(window=4)"])
@pytest.mark.parametrize("rope", [{}, {"rope_parameters": YARN}], ids=["plain", "yarn"])
def test_renumbering_equals_attention_with_the_gaps_closed(policy, rope):
    model = tiny("llama", **rope)
    with every_cut() as cuts:
        sequence, logits, _ = run(model, tokens(130), policy, INEXACT["renumber"][1])
    assert_equal(logits, renumbered_logits(model, sequence[:, :-1], cuts)[:, 129:])
    assert (logits - masked_logits(model, sequence[:, :-1], cuts)[:, 129:]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": YARN}),
        ("gemma3_text", {"layer_types": ["full_attention"] * 3}),
        ("gemma3_text", {}),
        ("cohere", {}),  # Interleaved pairs.
        ("phi3", {"partial_rotary_factor": 0.5}),
    ],
)
def test_moved_keys_equal_keys_computed_at_their_new_positions(family, changes):
    model, ids = tiny(family, **changes), tokens(200)
    with kvsift.sift(model, "tova", budget=16, renumber=True, chunk=50) as cache:
        model(ids, **using(cache))
    with kvsift.sift(model, "full") as afresh:
        model(ids[:, cache.kept_positions(0)[0]], **using(afresh))
    assert_equal(*(first_sequence(each).kv.gather(0).dense().keys for each in (cache, afresh)))


def test_renumbering_reads_and_writes_past_the_context(tokenizer):
    model, positions = tiny("llama", max_position_embeddings=330), []
    text = "All work and no play. " * 40
    with pytest.raises(kvsift.KvsiftError, match=r"past the model's context of 330.*renumber"):
        kvsift.Reader(model, tokenizer).ask(text, "Who?")
    reader = kvsift.Reader(model, tokenizer, budget=40, chunk=32, renumber=True)
    model.model.rotary_emb.register_forward_hook(
        lambda _, args, named, __: positions.append(int(named.get("position_ids", args[-1]).max())),
        with_kwargs=True,
    )
    answer = reader.ask(text, "Who?", max_new_tokens=300)
    assert (answer.prompt_tokens > 880, answer.kept_tokens, len(answer.token_ids)) == (
        True,
        40,
        300,
    )
    assert max(positions) == 329


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"chunk": 0}, "chunk must be a whole number"),
        ("llama", {"cache_bits": 2}, "can only be 8 or 4"),
        ("llama", {"hold": "yes"}, "True or False"),
        ("llama", {"hold": True, "budget": 0.5}, "tokens or bytes"),
        ("llama", {"hold": True, "budget": 32}, "no room for an answer"),
        ("llama", {"renumber": True, "policy": "full"}, "a policy that evicts"),
        ("llama", {"renumber": True}, "must fit the model's context of 1,024"),
        ("llama", {"policy": "kvzip", "hold": True}, "cannot hold"),
        ("llama", {"repeat": "partrep", "chunk": 64}, "reads the whole prompt"),
        ("llama", {"repeat": "echo", "cache_bits": 8}, "without cache_bits"),
        ("llama", {"policy": "ada:cake", "budget": 40}, "Use global"),
        ("llama", {"policy": "ada"}, "ada needs a scorer"),
        ("llama", {"policy": "global(floor=2):snapkv"}, "floor must be"),
        ("gpt2", {"renumber": True, "budget": 64}, "renumber needs rotary positions"),
        ("gpt2", {"policy": "expected-attention"}, "needs rotary positions"),
        ("bloom", {"policy": "full", "cache_bits": 8}, "cannot evict from bloom"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tokenizer, family, options, cause):
    with pytest.raises(kvsift.KvsiftError, match=cause):
        kvsift.Reader(tiny(family), tokenizer, **options).ask("Some text. " * 9, "Why?")


def test_a_replay_needs_a_reader_and_room_in_the_context(model, tokenizer):
    with (
        pytest.raises(kvsift.KvsiftError, match="Reader in place of sift"),
        kvsift.sift(model, "kvzip"),
    ):
        pass
    with pytest.raises(kvsift.KvsiftError, match="no room in the model's context"):
        kvsift.Reader(model, tokenizer, "kvzip").read("x" * 990)
