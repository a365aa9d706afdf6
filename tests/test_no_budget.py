"""kvsift evicts only when it is asked to, and says what that costs."""

import json
import re
from pathlib import Path

import pytest
import torch

import kvsift
from kvsift import KvsiftError, Reader
from kvsift.engine import full_cache
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import Policy
from kvsift.text.prompts import Prompts
from support.models import generate, tiny, tokens

TEXT = "Sphinx of black quartz, judge my vow.\n" * 20  # Well past the default budget.
ASKING = [
    {"budget": 512},
    {"policy": "snapkv"},
    {"policy": "auto"},
    {"chunk": 300},
    {"hold": True},
    {"renumber": True, "chunk": 100},
]
NOT_ASKING = [{}, {"cache_bits": 8}, {"policy": "full"}]


def stock_answer(model, tokenizer, new):
    ids = torch.tensor([Prompts(tokenizer).question(TEXT, "Who?")])
    return generate(model, ids, new=new)[0][0, ids.shape[1] :].tolist()


def test_a_reader_with_no_budget_gives_stocks_answer(model, tokenizer):
    reader, expected = Reader(model, tokenizer), stock_answer(model, tokenizer, 20)
    for answer in (
        reader.ask(TEXT, "Who?", max_new_tokens=20, keep="judge"),
        reader.read(TEXT).ask("Who?", max_new_tokens=20),
    ):
        assert list(answer.token_ids) == expected
        assert answer.kept_tokens == answer.read_tokens > 700
    cut = Reader(model, tokenizer, budget=512).ask(TEXT, "Who?", max_new_tokens=20)
    assert list(cut.token_ids) != expected


@pytest.mark.parametrize("options", ASKING + NOT_ASKING, ids=str)
def test_sift_and_the_reader_evict_only_when_asked(model, tokenizer, options):
    with kvsift.sift(model, **options) as cache:
        generate(model, tokens(700), cache, new=1)
    answer = Reader(model, tokenizer, **options).ask(TEXT, "Who?", max_new_tokens=1)
    default = 452 if "hold" in options else 512
    expected = (default, default) if options in ASKING else (700, answer.read_tokens)
    assert (round(cache.stats().kept_tokens[0]), answer.kept_tokens) == expected


def test_with_no_budget_any_causal_model_answers(tokenizer):
    model = tiny("bloom")
    answer = Reader(model, tokenizer).ask(TEXT, "Who?", max_new_tokens=3)
    assert list(answer.token_ids) == stock_answer(model, tokenizer, 3)


def test_the_library_says_once_what_a_budget_would_save(model, tokenizer, capsys):
    for options in ({"policy": "full"}, {"budget": 512}, {"repeat": "auto"}):
        Reader(model, tokenizer, **options).ask(TEXT, "Who?", max_new_tokens=1)
    assert capsys.readouterr().err == ""
    for _ in range(2):
        with kvsift.sift(model) as cache:
            generate(model, tokens(1000), cache, new=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"1,000 tokens take 375.0 KiB.*512 would keep 192.0 KiB.*kvsift tune", line)


@pytest.mark.parametrize("door", ["reader", "document", "sift"])
def test_what_will_not_fit_is_refused_unread_with_the_largest_budget(tokenizer, monkeypatch, door):
    model = tiny("llama", num_hidden_layers=40, num_key_value_heads=8, max_position_embeddings=4096)
    reader, free, calls = Reader(model, tokenizer, store=False), 60 * 2**20, []
    monkeypatch.setattr(full_cache, "free_bytes", lambda _: free)
    model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))

    def through_sift():
        with kvsift.sift(model) as cache:
            generate(model, tokens(3000), cache)

    ask = {
        "reader": lambda: reader.ask(TEXT * 4, "Who?"),
        "document": lambda: reader.read(TEXT * 4),
        "sift": through_sift,
    }[door]
    with pytest.raises(KvsiftError, match=r"60\.0 MiB is free") as refusal:
        ask()
    assert calls == []
    length, budget = re.search(r"([\d,]+) tokens.* would fit is (\d+)", str(refusal.value)).groups()
    fitting, too_large = (
        reader._pipeline.engine.sizes.resident_bytes(
            Policy.of("auto", int(budget) + more, Mode()),
            [int(length.replace(",", ""))],
        )
        for more in (0, 1)
    )
    assert fitting <= free < too_large


def test_a_documents_own_cache_is_not_counted_again_for_a_question(model, tokenizer, monkeypatch):
    reader = Reader(model, tokenizer)
    document = reader.read(TEXT)
    engine = reader._pipeline.engine
    whole = engine.sizes.resident_bytes(engine.policy, [document.stats().seen_tokens[0]])
    monkeypatch.setattr(full_cache, "free_bytes", lambda _: whole)
    assert len(document.ask_many(["Who?", "Why?", "How?"], max_new_tokens=1)) == 3
    with pytest.raises(KvsiftError, match="is free"):
        reader.ask_many([(TEXT, "Who?")] * 3)


@pytest.fixture
def run(with_model):
    Path("doc.txt").write_text(TEXT)
    return with_model


def test_ask_with_no_budget_gives_stocks_answer_and_names_tune(run, model, tokenizer):
    status, out, err = run("ask", "doc.txt", "Who?", "--max-new-tokens=9", "--json")
    assert status == 0, err
    figures = json.loads(out)
    assert figures["answer"] == tokenizer.decode(stock_answer(model, tokenizer, 9)).strip()
    assert figures["cache_bytes"] == figures["full_cache_bytes"]
    assert err.count("kvsift tune") == 1
    assert f"Kept all {figures['prompt_tokens']} tokens" in err
    assert (
        "kvsift tune" not in run("ask", "doc.txt", "Who?", "--budget=512", "--max-new-tokens=1")[2]
    )


def test_chunks_that_ask_chooses_itself_evict_nothing(run, monkeypatch):
    question = "ask", "doc.txt", "Who?", "--max-new-tokens=9", "--json"
    expected = json.loads(run(*question)[1])
    monkeypatch.setattr("kvsift.cli.checks.free_bytes", lambda _: 3_000_000)
    _, out, err = run(*question)
    assert "Reading it in chunks" in err
    found = json.loads(out)
    assert (found["answer"], found["kept_tokens"]) == (expected["answer"], found["read_tokens"])


def test_ask_refuses_in_one_line_before_it_reads(run, monkeypatch):
    for module in ("kvsift.cli.checks", "kvsift.engine.full_cache"):
        monkeypatch.setattr(f"{module}.free_bytes", lambda _: 1000)
    status, out, err = run("ask", "doc.txt", "Who?")
    assert (status, out, "Reading" in err) == (1, "", False)
    assert err.endswith("is free. No budget would fit either.\n")


@pytest.mark.parametrize(
    ("flags", "evicts"), [([], False), (["--hold"], True), (["--budget=512"], True)]
)
def test_a_chats_own_hold_does_not_ask_for_eviction(run, flags, evicts):
    said = TEXT.replace("\n", " ") + "\nWho?\n"
    status, _, err = run("chat", "--max-new-tokens=2", *flags, said=said)
    assert status == 0, err
    kept, seen = map(int, re.findall(r"\[(\d+) of (\d+) tokens kept", err)[-1])
    assert seen > 700
    assert kept <= 512 if evicts else kept == seen


def test_a_document_compressed_with_no_budget_keeps_everything(run, model, tokenizer):
    status, _, err = run("compress", "doc.txt")
    assert (status, "Kept all" in err, "kvsift tune" in err) == (0, True, True), err
    answer = kvsift.Document.load("doc.kvsift", model, tokenizer).ask("Who?", max_new_tokens=9)
    assert list(answer.token_ids) == stock_answer(model, tokenizer, 9)


def test_plan_keeps_its_default_budget(run):
    figures = json.loads(run("plan", "--tokens=1024", "--json")[1])
    assert figures["asked"]["cache"] * 2 == figures["full"]["cache"]
