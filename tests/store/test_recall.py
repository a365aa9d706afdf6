"""A prompt that begins like an earlier one prefills only the rest, and is cut as if it had not."""

import pytest
import torch

from kvsift import Document, KvsiftError, Reader
from kvsift.paged import recall
from support.models import FAMILIES, UNUSUAL, tiny
from support.oracle import every_cut
from support.storing import NEW, TEXT, entries, in_letters, passes
from support.watch import float_bytes_reachable_from


def recalled_and_fresh(model, tokenizer, options, question="Which boat?", text=TEXT, **ask):
    """Returns the answer and the cuts of a second question, with a store and without."""
    storing, results = Reader(model, tokenizer, store=True, **options), []
    storing.ask(text, "Who left first, and from which pier?", max_new_tokens=1)
    for reader in storing, Reader(model, tokenizer, **options):
        with every_cut() as cuts:
            results.append((reader.ask(text, question, **NEW, **ask), cuts))
    return results


@pytest.mark.parametrize("family", [*FAMILIES, *UNUSUAL])
@pytest.mark.parametrize("options", [{}, {"policy": "trail", "budget": 64}], ids=str)
def test_every_family_recalls_what_a_fresh_prefill_gives(tokenizer, family, options):
    (recalled, _), (fresh, _) = recalled_and_fresh(tiny(family), tokenizer, options)
    assert (recalled.recalled_tokens, fresh.recalled_tokens) == (512, 0)
    assert (recalled.token_ids, recalled.cache_bytes) == (fresh.token_ids, fresh.cache_bytes)


@pytest.mark.parametrize(
    "options",
    [
        *({"policy": name} for name in ("auto", "snapkv", "cake", "tova", "kvzip", "random")),
        {"policy": "graphkv:snapkv"},
        {"policy": "streaming", "hold": True},
        {"policy": "trail", "cache_bits": 8},
    ],
    ids=str,
)
def test_a_policy_keeps_the_tokens_that_it_keeps_of_a_fresh_prefill(model, tokenizer, options):
    (recalled, cuts), (fresh, expected) = recalled_and_fresh(
        model, tokenizer, options | {"budget": 64}
    )
    assert recalled.recalled_tokens == 512
    assert (recalled.token_ids, cuts) == (fresh.token_ids, expected)


def test_a_recalled_prefix_is_no_earlier_turn(model, tokenizer):
    """`keydiff` protects the end of a later turn, and nothing of a first one."""
    options = {"policy": "keydiff", "budget": 64}
    (recalled, cuts), (_, expected) = recalled_and_fresh(model, tokenizer, options)
    assert (recalled.recalled_tokens, cuts) == (512, expected)


def test_marks_hold_in_a_recalled_prefix(model, tokenizer):
    options, marks = {"policy": "trail", "budget": 64}, {"keep": "Boat 37", "focus": "Boat 74"}
    (recalled, cuts), (_, expected) = recalled_and_fresh(model, tokenizer, options, **marks)
    assert (recalled.recalled_tokens, cuts) == (512, expected)


def test_the_scorers_window_is_prefilled_even_if_it_is_stored(model, tokenizer):
    options = {"policy": "snapkv", "budget": 64}
    (recalled, cuts), (_, expected) = recalled_and_fresh(model, tokenizer, options, "?", TEXT[:510])
    assert 512 < recalled.read_tokens < 512 + 32
    assert (recalled.recalled_tokens, cuts) == (256, expected)


@pytest.mark.parametrize(
    "options",
    [{"policy": "h2o"}, {"policy": "expected-attention"}, {"chunk": 300}, {"renumber": True}],
    ids=str,
)
def test_what_would_differ_neither_recalls_nor_stores(model, tokenizer, tmp_path, options):
    reader = Reader(model, tokenizer, budget=64, store=tmp_path, **options)
    alone = reader.ask(TEXT, "Who?", **NEW)
    assert entries(tmp_path) == []
    Reader(model, tokenizer, store=tmp_path).ask(TEXT, "Who?", max_new_tokens=1)
    after = reader.ask(TEXT, "Who?", **NEW)
    assert (after.recalled_tokens, after.token_ids) == (0, alone.token_ids)


def test_only_the_rest_is_prefilled_under_any_budget_after_a_restart(model, tokenizer, tmp_path):
    Reader(model, tokenizer, "snapkv", budget=40, store=tmp_path).ask(TEXT, "Who?", **NEW)
    for options in {}, {"budget": 100}:
        reader = Reader(tiny("llama"), tokenizer, store=tmp_path, **options)
        reader.warm_up()
        with passes(reader._pipeline.engine.model) as lengths:
            answer = reader.ask(TEXT, "Why?", max_new_tokens=1)
        assert lengths == [answer.read_tokens - 512]


def test_a_plain_ask_uses_no_store_but_a_batch_on_one_text_does(model, tokenizer):
    reader, pairs = Reader(model, tokenizer, "trail", budget=64), [(TEXT, "Who?"), (TEXT, "Why?")]
    alone = [reader.ask(*pair, **NEW) for pair in pairs]
    assert reader._pipeline.storing.store.used_bytes == 0
    together = reader.ask_many(pairs, **NEW)
    assert [answer.recalled_tokens for answer in together] == [0, 512]
    assert [a.token_ids for a in together] == [a.token_ids for a in alone]


def test_prompts_that_are_packed_together_are_stored(model, tokenizer):
    reader, texts = (
        Reader(model, tokenizer, "trail", budget=64, store=True),
        [TEXT[:300], TEXT[9:320]],
    )
    with passes(model) as lengths:
        first = reader.ask_many([(text, "Who?") for text in texts], **NEW)
    assert lengths[0] == sum(answer.read_tokens for answer in first)
    again = reader.ask_many([(text, "Who?") for text in texts], **NEW)
    assert [(a.recalled_tokens, a.token_ids) for a in again] == [(256, a.token_ids) for a in first]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"policy": "trail", "budget": 64}], ids=str)
def test_each_turn_of_a_chat_equals_a_fresh_prefill(tokenizer, family, options):
    reader = Reader(tiny(family), tokenizer, **options)
    chats = reader.chat("Be brief."), reader.chat("Be brief.", reuse="none")
    for message in TEXT, "Which pier?", "And the boat?":
        recalled, fresh = (chat.ask(message, **NEW) for chat in chats)
        assert (recalled.token_ids, fresh.recalled_tokens) == (fresh.token_ids, 0)
    for chat in chats:
        chat.messages[1]["content"] = TEXT + " Who?"
    recalled, fresh = (chat.ask("Why?", **NEW) for chat in chats)
    assert (recalled.token_ids, recalled.recalled_tokens) == (fresh.token_ids, 512)


def test_a_chat_holds_one_cache_and_has_the_rest_on_disk(model, tokenizer):
    chat = Reader(model, tokenizer, budget=40).chat()
    chat.ask(TEXT, **NEW)
    stats = chat.stats()
    assert stats.wide_bytes == 512 * 384
    assert float_bytes_reachable_from(chat) < 1.1 * stats.cache_bytes


@pytest.mark.parametrize("options", [{"policy": "h2o"}, {"chunk": 300}], ids=str)
def test_with_no_recall_a_later_turn_continues_its_cut_cache(model, tokenizer, options):
    reader, answers = Reader(in_letters(model, tokenizer), tokenizer, budget=64, **options), []
    for chat in reader.chat(), reader.chat(reuse="cut"):
        chat.ask(TEXT, **NEW)
        with passes(model) as lengths:
            answers.append(chat.ask("Why?", **NEW).token_ids)
        assert lengths[0] < 60
    assert answers[0] == answers[1]


def test_a_hybrid_saves_its_state_where_prompts_part(tokenizer):
    model, recalled = tiny("lfm2"), []
    storing, fresh = (Reader(model, tokenizer, "trail", budget=64, store=s) for s in (True, None))
    for start in range(3):
        ours, its = (
            r.ask(TEXT[start:400], "Who?", system=TEXT[:300], **NEW) for r in (storing, fresh)
        )
        assert ours.token_ids == its.token_ids
        recalled.append(ours.recalled_tokens)
    assert recalled == [0, 0, 256]


def test_partrep_recalls_what_comes_before_its_turn(model, tokenizer):
    options = {"policy": "trail", "budget": 64, "repeat": "partrep(selector=surprisal)"}
    storing, fresh = (Reader(model, tokenizer, store=store, **options) for store in (True, None))
    storing.ask("The tide is out.", "Who?", system=TEXT, max_new_tokens=1)
    ours, its = (r.ask(TEXT[:90], "Why?", system=TEXT, **NEW) for r in (storing, fresh))
    assert (ours.recalled_tokens, ours.read_tokens) == (512, its.read_tokens)
    assert ours.token_ids == its.token_ids


def test_longrope_shares_nothing_across_its_switch(tokenizer):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    model = tiny("phi3", original_max_position_embeddings=400, rope_parameters=rope)
    storing, fresh = (Reader(model, tokenizer, "trail", budget=64, store=s) for s in (True, None))
    for text, recalled in (TEXT[:300], 0), (TEXT[:420], 0), (TEXT, 256), (TEXT[:290], 256):
        ours, its = (reader.ask(text, "Who?", **NEW) for reader in (storing, fresh))
        assert (ours.recalled_tokens, ours.token_ids) == (recalled, its.token_ids)


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2", "gemma4_text"])
def test_a_prompt_that_is_short_of_memory_goes_through_the_store(tokenizer, monkeypatch, family):
    model = tiny(family, max_position_embeddings=4096)
    expected = Reader(model, tokenizer, "trail", budget=64).ask(TEXT * 4, "Who?", **NEW)
    monkeypatch.setattr(recall, "free_bytes", lambda _: 1000)
    reader = Reader(model, tokenizer, "trail", budget=64, store=True)
    with passes(model) as lengths:
        assert reader.ask(TEXT * 4, "Who?", **NEW).token_ids == expected.token_ids
    assert max(lengths) == 1024 < expected.read_tokens / 2


@pytest.mark.parametrize(("family", "recalled"), [("llama", 512), ("gemma2", 0), ("lfm2", 0)])
def test_a_document_saved_with_no_budget_takes_any(tokenizer, tmp_path, family, recalled):
    model, path = tiny(family), tmp_path / "doc.kvsift"
    Reader(model, tokenizer).read(TEXT).save(path)
    for budget in 48, 0.25:
        document = Document.load(path, model, tokenizer, policy="trail", budget=budget)
        answer = document.ask("Who?", **NEW)
        fresh = Reader(model, tokenizer, "trail", budget=budget).ask(TEXT, "Who?", **NEW)
        assert (answer.token_ids, answer.kept_tokens) == (fresh.token_ids, fresh.kept_tokens)
        assert answer.recalled_tokens == recalled
        assert document.chat().ask("Why?", **NEW).recalled_tokens == 512
    assert document.stats().cache_bytes == 0
    with pytest.raises(KvsiftError, match="cannot be saved"):
        document.save(path)


def test_a_document_that_was_cut_takes_no_budget(model, tokenizer, tmp_path):
    for options in {"budget": 64}, {"cache_bits": 8}:
        Reader(model, tokenizer, **options).read(TEXT).save(tmp_path / "doc")
        with pytest.raises(KvsiftError, match="takes no --budget"):
            Document.load(tmp_path / "doc", model, tokenizer, budget=48)


def test_a_saved_documents_cache_serves_no_other_prompt(model, tokenizer, tmp_path):
    Reader(model, tokenizer).read(TEXT).save(tmp_path / "doc")
    Document.load(tmp_path / "doc", model, tokenizer, budget=48, store=tmp_path)
    assert len(entries(tmp_path)) == 2
    assert Reader(model, tokenizer, store=tmp_path).ask(TEXT, "Who?", **NEW).recalled_tokens == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
def test_a_gpu_recalls_and_checks(tokenizer, family):
    model = tiny(family).cuda()
    (recalled, _), (fresh, _) = recalled_and_fresh(
        model, tokenizer, {"policy": "trail", "budget": 64}
    )
    assert (recalled.recalled_tokens, recalled.token_ids) == (512, fresh.token_ids)
    exact = Reader(model, tokenizer, budget=64).ask(TEXT, "Who?", check="exact", **NEW)
    assert exact.token_ids == Reader(model, tokenizer).ask(TEXT, "Who?", **NEW).token_ids


@pytest.mark.parametrize("reuse", ["cut", "none"])
def test_a_chat_can_keep_out_of_a_named_store(model, tokenizer, tmp_path, reuse):
    Reader(model, tokenizer, budget=48, store=tmp_path).chat(reuse=reuse).ask(TEXT, **NEW)
    assert entries(tmp_path) == []


def test_only_a_long_recall_and_its_late_cut_trim_the_heap_as_they_go(tokenizer, monkeypatch):
    model, trims = tiny("llama", max_position_embeddings=4096), []
    monkeypatch.setattr("kvsift.paged.prefill_pass.trim_heap", lambda: trims.append(None))
    reader = Reader(model, tokenizer, budget=64, hold=True, store=True)

    def trims_in(text):
        trims.clear()
        assert len(reader.ask(text, "Who?", max_new_tokens=100, stop=[]).token_ids) == 100
        return len(trims)

    assert [trims_in(text) for text in (TEXT * 3, TEXT, TEXT * 3)] == [0, 0, 2]
