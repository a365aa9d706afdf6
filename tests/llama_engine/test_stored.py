"""Recall and checking on llama.cpp."""

import shutil

import pytest
import torch

import kvsift
from kvsift import Document, KvsiftError, Reader
from kvsift.engine.engine import Extension
from kvsift.engine.prompt import Prompt
from kvsift.engine.verifier import MOST_VERIFIED, StoreUse
from kvsift.eviction.options import Mode
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.store.store import Store
from llama_engine.driving import plain_llama_cpp, run
from llama_engine.tiny_files import SMALL
from support.storing import NEW, TEXT, entries, first_difference

MODELS = ["llama", "gemma2", "long_window", "gemma4", "lfm2", "qwen3_5"]
BUDGETS = pytest.mark.parametrize("options", [{}, {"policy": "even:trail", "budget": 64}], ids=str)


@BUDGETS
@pytest.mark.parametrize("name", MODELS)
def test_a_stored_prefix_gives_a_fresh_prefills_answer(files, tmp_path, name, options):
    Reader(*files.load(name), store=tmp_path, **options).ask(TEXT, "Who?", max_new_tokens=1)
    for other in options, {"policy": "snapkv", "budget": 48}:
        readers = (Reader(*files.load(name), store=store, **other) for store in (tmp_path, None))
        recalled, fresh = (reader.ask(TEXT, "Which boat?", **NEW) for reader in readers)
        assert (recalled.recalled_tokens, recalled.token_ids) == (512, fresh.token_ids)


@pytest.mark.parametrize(
    "options",
    [{"policy": "keydiff"}, {"policy": "even:kvzip"}, {"policy": "even:trail", "hold": True}],
    ids=str,
)
def test_other_policies_recall_too(files, options):
    storing, fresh = (
        Reader(*files.load("llama"), budget=64, store=s, **options) for s in (True, None)
    )
    storing.ask(TEXT, "Who?", max_new_tokens=1)
    ours, its = (r.ask(TEXT, "Why?", focus="Boat 74", **NEW) for r in (storing, fresh))
    assert (ours.recalled_tokens, ours.token_ids) == (512, its.token_ids)


@BUDGETS
@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_each_turn_of_a_chat_equals_a_fresh_prefill(files, name, options):
    reader = Reader(*files.load(name), **options)
    chats = reader.chat(), reader.chat(reuse="none")
    for message in TEXT[:300], TEXT[:300], "Which pier?":
        recalled, fresh = (chat.ask(message, **NEW) for chat in chats)
        assert recalled.token_ids == fresh.token_ids
    for chat in chats:
        chat.messages[4]["content"] = "Which boat?"
    recalled, fresh = (chat.ask("Why?", **NEW) for chat in chats)
    assert (recalled.recalled_tokens, recalled.token_ids) == (512, fresh.token_ids)


@pytest.mark.parametrize("name", MODELS)
def test_both_checks_agree_with_the_full_cache(files, name):
    pairs, new = [(TEXT, "Who?"), (TEXT[:200], "Why?")], {"max_new_tokens": 40}
    full = [answer.token_ids for answer in Reader(*files.load(name)).ask_many(pairs, **new)]
    reader = Reader(*files.load(name), budget=36)
    exact = reader.ask_many(pairs, check="exact", **new)  # The two take turns in one context.
    assert [(a.token_ids, a.kept_tokens) for a in exact] == [(tokens, 36) for tokens in full]
    for answer, tokens in zip(reader.ask_many(pairs, check="report", **new), full, strict=True):
        found = answer.check.position, answer.check.token_id, answer.check.full_token_id
        assert found == first_difference(answer.token_ids, tokens)


def test_in_16_bits_a_checks_logits_are_those_of_the_full_caches_decode_steps():
    """It takes a real model, which turns another kernel's rounding into errors of about 0.1."""
    model, tokenizer = kvsift.load_gguf(SMALL)
    ids = tokenizer.encode(TEXT)
    prompt, answer = ids[:100], ids[100 : 100 + MOST_VERIFIED]
    decoded = run(model.engine(KEEP_ALL), prompt, answer)[1][1:]
    job = Extension(Prompt(prompt), answer_tokens=1, store=StoreUse(Store(), wants_verifier=True))
    (prefill,) = model.engine(Policy.of("even:trail", 48, Mode())).extend([job])
    checked = prefill.verifier.fork(selects=False).run(answer)

    def plain_logits(batch_tokens):
        plain = plain_llama_cpp(SMALL, flash_attn=True, logits_all=True)
        plain.eval(prompt)
        for start in range(0, len(answer), batch_tokens):
            plain.eval(answer[start : start + batch_tokens])
        return torch.from_numpy(plain.scores[len(prompt) : plain.n_tokens].copy())

    # On some processors, llama.cpp itself rounds a batch otherwise than a decode step.
    unavoidable = (plain_logits(16) - plain_logits(1)).abs().mean()
    assert (checked - decoded).abs().mean() <= 2 * unavoidable


def test_a_long_seeded_answer_is_exact(files):
    options = {"max_new_tokens": 330, "temperature": 0.5, "seed": 1, "stop": []}
    pairs = [(TEXT[:420], "Who?"), (TEXT[:100], "Why?")]
    full = Reader(*files.load("llama")).ask_many(pairs, **options)
    exact = Reader(*files.load("llama"), budget=64).ask_many(pairs, check="exact", **options)
    assert [a.token_ids for a in exact] == [a.token_ids for a in full]
    assert len(exact[0].token_ids) > 100
    assert exact[0].check.repairs > 0


def test_a_quantised_cache_is_recalled_but_not_checked(files, tmp_path):
    options = {"policy": "even:trail", "budget": 64, "cache_bits": 8}
    reader = Reader(*files.load("wide", "float16"), store=tmp_path, **options)
    first, second = (reader.ask(TEXT, "Who?", max_new_tokens=4) for _ in range(2))
    assert (second.recalled_tokens, second.token_ids) == (512, first.token_ids)
    with pytest.raises(KvsiftError, match="quantises the prompt as it is read"):
        reader.ask(TEXT, "Who?", check="report")


def test_another_file_or_setting_never_matches(files, tmp_path):
    def recalled(path, **options):
        reader = Reader(*kvsift.load_gguf(path, **options), store=tmp_path)
        return reader.ask(TEXT, "Who?", max_new_tokens=1).recalled_tokens

    copy = shutil.copy(files["llama"], tmp_path / "copy.gguf")
    assert [recalled(files["llama"]), recalled(copy)] == [0, 512]
    assert [recalled(copy, dtype="float32"), recalled(copy, flash_attention=False)] == [0, 0]
    tensor = files.load("llama")[0].runner.weights.file.tensors["blk.0.ffn_up.weight"]
    with copy.open("r+b") as file:  # No sample of the weights has this one.
        file.seek(tensor.offset + tensor.nbytes - 4)
        file.write(bytes(4))
    assert recalled(copy) == 0
    assert len(entries(tmp_path)) == 8


@pytest.mark.parametrize(("name", "recalled"), [("llama", 512), ("gemma2", 0)])
def test_a_document_saved_with_no_budget_takes_any(files, tmp_path, name, recalled):
    options = {"policy": "even:trail", "budget": 48}
    Reader(*files.load(name)).read(TEXT).save(tmp_path / "doc")
    answer = Document.load(tmp_path / "doc", *files.load(name), **options).ask("Who?", **NEW)
    fresh = Reader(*files.load(name), **options).ask(TEXT, "Who?", **NEW)
    assert (answer.recalled_tokens, answer.token_ids) == (recalled, fresh.token_ids)


@pytest.mark.parametrize("name", ["llama", "gemma2", "lfm2"])
def test_a_cut_document_is_checked_against_its_whole_text(files, name):
    full = Reader(*files.load(name)).ask(TEXT, "Who?", **NEW).token_ids
    document = Reader(*files.load(name), budget=40).read(TEXT)
    report = document.ask("Who?", check="report", **NEW)
    found = report.check.position, report.check.token_id, report.check.full_token_id
    assert found == first_difference(report.token_ids, full)
    assert document.ask("Who?", check="exact", **NEW).token_ids == full
