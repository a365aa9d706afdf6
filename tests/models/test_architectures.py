"""Hybrids, shared keys, chunked and latent attention, and multimodal checkpoints on text."""

import json
from functools import cache

import pytest
import torch
from transformers import DynamicCache
from transformers.models.qwen3_5 import modeling_qwen3_5

import kvsift
from kvsift import Document, KvsiftError, Reader
from kvsift.eviction.policy import KEEP_ALL
from kvsift.paged.memory_plan import Sizes
from kvsift.text.prompts import Prompts
from support import models
from support.models import assert_equal, generate, padded, tokens, using
from support.oracle import cache_of, every_cut, masked_logits, snapshot
from support.service import Service

MULTIMODAL = ["mistral3", "qwen3_vl"]
TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 2

every_family = pytest.mark.parametrize("family", [*models.UNUSUAL, *MULTIMODAL])
one_of_each = pytest.mark.parametrize(
    "family", ["qwen3_5_text", "gemma4_text", "llama4_text", "deepseek_v3"]
)


@cache
def tiny(family):
    return models.multimodal(family) if family in MULTIMODAL else models.tiny(family)


def assert_follows_the_oracle(model, sequence, logits, cuts):
    """`logits` chose the last tokens of `sequence`."""
    assert_equal(logits, masked_logits(model, sequence[:, :-1], cuts)[:, -logits.shape[1] :])


@every_family
def test_with_nothing_evicted_a_batch_equals_stock(family):
    model, rows = tiny(family), [tokens(50), tokens(23, seed=1)]
    with kvsift.sift(model, "full") as cache:
        logits = generate(model, padded(rows), cache)[1]
    assert_equal(logits, torch.cat([generate(model, row)[1] for row in rows]))


@every_family
@pytest.mark.parametrize(
    ("policy", "mode"), [("auto", {"chunk": 30}), ("trail", {}), ("trail", {"hold": True})], ids=str
)
def test_two_turns_equal_the_oracle(family, policy, mode):
    model = tiny(family)
    with every_cut() as cuts, kvsift.sift(model, policy, budget=40, **mode) as cache:
        first, logits = generate(model, tokens(170), cache, new=28)
        assert_follows_the_oracle(model, first, logits, cuts)
        if policy == "auto":  # After a late cut, the history is read again.
            cuts.clear()
        second, logits = generate(model, torch.cat([first, tokens(20, seed=1)], 1), cache)
    assert_follows_the_oracle(model, second, logits, cuts)
    assert not torch.allclose(logits, masked_logits(model, second[:, :-1], [])[:, -6:], atol=1e-3)


@one_of_each
@pytest.mark.parametrize("policy", ["h2o", "graphkv:snapkv(window=4)", "ada:knorm"])
def test_other_policies_equal_the_oracle_in_a_batch(family, policy):
    model, rows = tiny(family), [tokens(100), tokens(70, seed=1)]
    with kvsift.sift(model, policy, budget=40) as cache:
        sequences, logits = generate(model, padded(rows), cache)
    for at, row in enumerate(rows):
        cut, own = snapshot(model, cache, row.shape[1], at), sequences[[at], -row.shape[1] - 6 :]
        assert_follows_the_oracle(model, own, logits[[at]], [cut])


@one_of_each
def test_a_marked_question_leaves_no_trace_but_the_cut(family):
    model = tiny(family)
    with every_cut() as cuts, kvsift.sift(model, "trail", budget=48, focus=range(5, 12)) as cache:
        assert_follows_the_oracle(model, *generate(model, tokens(120), cache), cuts)


@one_of_each
def test_beams_equal_stock(family):
    model = tiny(family)
    with kvsift.sift(model, "full") as cache:
        found = generate(model, tokens(30), cache, num_beams=3)[0]
    assert torch.equal(found, generate(model, tokens(30), num_beams=3)[0])


@every_family
def test_a_saved_document_equals_the_oracle(family, tokenizer, tmp_path):
    model, path = tiny(family), tmp_path / "text.kvsift"
    Reader(model, tokenizer, budget=48).read(TEXT).save(path)
    cache = cache_of(document := Document.load(path, model, tokenizer))
    cut = snapshot(model, cache, document.stats().seen_tokens[0])
    ids = torch.tensor([Prompts(tokenizer).question(TEXT, "Where?")])
    with every_cut() as cuts, kvsift.sift(model, cache):
        assert_follows_the_oracle(model, *generate(model, ids, cache), [cut, *cuts])


@one_of_each
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_document_answers_as_before_it_was_saved(family, bits, tokenizer, tmp_path):
    model = tiny(family)
    document = Reader(model, tokenizer, budget=48, cache_bits=bits).read(TEXT)
    document.save(path := tmp_path / "text.kvsift")
    both = document, Document.load(path, model, tokenizer)
    assert len({own.ask("Where?", max_new_tokens=5).token_ids for own in both}) == 1


@every_family
def test_served_rows_join_and_leave_and_answer_as_alone(family, tokenizer):
    model, asked = tiny(family), [(TEXT, 20), (TEXT[9:], 4), ("Short.", 9)]
    service = Service(model, tokenizer)
    for text, count in asked:
        service.submit(text, max_tokens=count)
    service.results()
    reader = Reader(model, tokenizer, budget=48)
    assert [tuple(own.tokens) for own in service.jobs] == [
        reader.chat().ask(text, max_new_tokens=count).token_ids for text, count in asked
    ]


@pytest.mark.parametrize("family", models.SEAMLESS)
def test_any_causal_model_is_served_with_the_full_cache(family, tokenizer):
    model = tiny(family)
    service = Service(model, tokenizer, "full")
    service.submit(TEXT, max_tokens=5)
    service.results()
    ids = torch.tensor([service.jobs[0].prompt_ids])
    assert service.jobs[0].tokens == generate(model, ids, new=5)[0][0, -5:].tolist()
    with pytest.raises(Exception, match=f"cannot evict from {family} models. Use the policy full"):
        service.submit(TEXT, policy="auto")


@every_family
def test_the_plan_and_the_stats_count_what_stock_caches(family):
    model = tiny(family)
    model(tokens(5), **using(stock := DynamicCache(config=model.config)))
    kv = sum(
        own.keys.nbytes + own.values.nbytes
        for own in stock.layers
        if getattr(own, "keys", None) is not None
    )
    state = sum(
        own.nbytes
        for layer in stock.layers
        for kind in ("conv_states", "recurrent_states")
        for own in getattr(layer, kind, {}).values()
        if own is not None
    )
    with kvsift.sift(model, "full") as cache:
        model(tokens(5), **using(cache))
    sizes = Sizes.of(model.config, torch.float32, torch.device("cpu"))
    assert (cache.stats().full_cache_bytes, cache.stats().state_bytes) == (kv, state)
    assert (5 * sizes.schedule(KEEP_ALL).token_bytes, sizes.state_bytes) == (kv, state)


def test_a_hybrids_failed_step_loses_nothing():
    model = tiny("qwen3_5_text")

    def fail(*_):
        hook.remove()
        raise KeyboardInterrupt

    with kvsift.sift(model, "full") as cache:
        ids = generate(model, tokens(30), cache)[0]
        hook = model.model.layers[3].register_forward_hook(fail)
        with pytest.raises(KeyboardInterrupt):
            model(ids[:, -1:], **using(cache))
        assert_equal(model(ids[:, -1:], **using(cache)).logits, model(ids).logits[:, -1:])


def test_a_recurrent_layer_that_ignores_its_state_is_refused(monkeypatch):
    def forgetting(*args, real=modeling_qwen3_5.torch_chunk_gated_delta_rule, **options):
        return real(*args, **options | {"initial_state": None})

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", forgetting)
    model = models.tiny("qwen3_5_text")
    with pytest.raises(KvsiftError, match=r"cannot continue.*policy full"), kvsift.sift(model):
        pass


def test_layers_that_share_keys_help_to_score_them():
    groups = []

    class Noting(kvsift.Scorer):
        window = 4

        def score(self, layer):
            groups.append(layer.attention.shape[1:3])
            return layer.attention.sum(dim=(1, 2))

    with kvsift.sift(model := tiny("gemma4_text"), Noting(), budget=6) as cache:
        generate(model, tokens(40), cache, new=1)
    assert groups == [(2 * 4, 4)] * 2


def test_layers_with_different_numbers_of_heads_share_the_budget():
    changes = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
    model = models.tiny("gemma4_text", **changes)
    with every_cut() as cuts, kvsift.sift(model, "trail", budget=34) as cache:
        assert_follows_the_oracle(model, *generate(model, tokens(200), cache), cuts)
    assert [len(layer) for layer in cuts[0][1]] == [2, 1, 2, 1]
    assert sum(len(head) for layer in cuts[0][1] for head in layer) == 6 * 34


@one_of_each
def test_compiling_gives_way_with_its_reason(family):
    with (
        pytest.warns(UserWarning, match="decodes uncompiled: it"),
        kvsift.sift(model := tiny(family), compile=True) as cache,
    ):
        assert_equal(generate(model, tokens(9), cache)[1], generate(model, tokens(9))[1])


@pytest.mark.parametrize("family", [*MULTIMODAL, "qwen3_5_text"])
def test_the_commands_take_the_checkpoint(family, command, tokenizer, tmp_path):
    (model := tiny(family)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(TEXT.strip())
    options = "--model", "model", "--budget=48", "--max-new-tokens=4", "--json"
    expected = Reader(model, tokenizer, budget=48).ask(TEXT.strip(), "Why?", max_new_tokens=4)
    answer = json.loads(command("ask", "text.txt", "Why?", *options)[1])
    assert (answer["answer"], answer["kept_tokens"]) == (expected.text, 48)
    planned = json.loads(command("plan", "--tokens=200", *options)[1])
    assert planned["asked"]["state"] == answer["state_bytes"] == expected.state_bytes
