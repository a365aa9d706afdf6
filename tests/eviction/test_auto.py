"""`auto`, as a policy and as a repetition, equals the named method that it stands for."""

import json

import pytest
import torch

import kvsift
from kvsift import Reader
from kvsift.reader.saved import Saved
from support.models import assert_equal, generate, tiny, tokens
from support.oracle import every_cut, masked_logits

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 3
SHORT = {"max_new_tokens": 6}


def cuts_of(work):
    with every_cut() as cuts:
        work()
    return cuts


def test_with_a_question_in_view_it_is_linger(model, tokenizer):
    def ask(policy):
        return cuts_of(
            lambda: Reader(model, tokenizer, policy, budget=48).ask(TEXT, "Why?", **SHORT)
        )

    assert ask(None) == ask("linger") != ask("recital")
    with kvsift.sift(model, budget=48) as default, kvsift.sift(model, "linger", budget=48) as named:
        assert_equal(*(generate(model, tokens(130), cache)[1] for cache in (default, named)))


@pytest.mark.parametrize("options", [{}, {"chunk": 60}, {"repeat": "partrep(selector=surprisal)"}])
def test_for_a_document_it_is_recital(model, tokenizer, options):
    def read(policy):
        return cuts_of(lambda: Reader(model, tokenizer, policy, budget=48, **options).read(TEXT))

    assert read("auto") == read("recital") != read("trail")


@pytest.mark.parametrize(
    ("length", "options"),
    [(990, {}), (600, {"renumber": True, "chunk": 300})],
    ids=["whole", "chunk"],
)
def test_a_document_with_no_room_for_a_replay_gets_linger(model, tokenizer, length, options):
    def read(policy):
        reader = Reader(model, tokenizer, policy, budget=48, **options)
        return cuts_of(lambda: reader.read((TEXT * 9)[:length]))

    assert read("auto") == read("linger")
    with pytest.raises(kvsift.KvsiftError, match="replay"):
        read("recital")


def test_a_documents_question_and_held_answer_equal_the_oracle(model, tokenizer):
    with every_cut() as cuts:
        chat = Reader(model, tokenizer, budget=64, hold=True).read(TEXT).chat()
        answer = chat.ask("Why?", max_new_tokens=40)
    ids = torch.tensor([chat._sequences[0].ids])
    expected = masked_logits(model, ids, cuts)[0, answer.read_tokens - 1 :].argmax(dim=-1)
    assert list(answer.token_ids) == expected.tolist()
    assert len(cuts) > 3


def test_it_takes_no_option(model, tokenizer):
    with pytest.raises(kvsift.KvsiftError, match="auto"):
        Reader(model, tokenizer, "auto(window=8)")


def test_a_wrapper_wraps_each_of_its_choices(model, tokenizer):
    def kept(policy):
        document = Reader(model, tokenizer, policy, budget=48).read(TEXT)._prefilled
        snapshot = document.pipeline.engine.export(document.sequence)
        return [layer.dense().positions.tolist() for layer in snapshot.layers]

    def answer(policy):
        return Reader(model, tokenizer, policy, budget=48).ask(TEXT, "Who?", **SHORT).token_ids

    graphkv = "graphkv(neighbours=8):"
    assert kept(f"{graphkv}auto") == kept(f"{graphkv}recital") != kept("auto")
    assert answer(f"{graphkv}auto") == answer(f"{graphkv}linger") != answer("auto")


@pytest.mark.parametrize("text", [TEXT, "A short text, beside its template."])
def test_the_repetition_reads_twice_and_keeps_no_more_than_the_prompt(model, tokenizer, text):
    def ask(**options):
        return Reader(model, tokenizer, **options).ask(text, "Why?", **SHORT)

    auto, full = ask(repeat="auto"), ask(repeat="full")
    assert auto.read_tokens == full.read_tokens
    assert auto.kept_tokens == min(auto.prompt_tokens, full.kept_tokens * 6 // 10)
    named = ask(repeat="full-trail"), ask(repeat="full", policy="trail", budget=auto.kept_tokens)
    assert {answer.token_ids for answer in named} == {auto.token_ids}


def test_the_repetition_leaves_its_cut_to_a_policy_or_to_another_engine(model, tokenizer):
    auto, full = (
        Reader(model, tokenizer, "knorm", budget=20, repeat=name).ask(TEXT, "Why?", **SHORT)
        for name in ("auto", "full")
    )
    assert (auto.token_ids, auto.kept_tokens) == (full.token_ids, 20)
    assert kvsift.rewrite(model, tokenizer, "One.", "auto") == "One.\n\nOne."


def test_a_prompt_with_no_room_for_a_second_copy_is_read_once(model, tokenizer):
    answer = Reader(model, tokenizer, repeat="auto").ask(TEXT * 3, "Why?", **SHORT)
    assert answer.repeated_tokens == 0
    assert answer.kept_tokens == answer.read_tokens == answer.prompt_tokens
    with pytest.raises(kvsift.KvsiftError, match="with its repetition"):
        Reader(model, tokenizer, repeat="full-trail").ask(TEXT * 3, "Why?")


def test_an_evaluation_reads_past_the_context_with_renumber(command, tokenizer, tmp_path):
    tiny("llama", max_position_embeddings=400).save_pretrained("short")
    tokenizer.save_pretrained("short")
    status, _, said = command(
        *("eval", "continuation(length=700,haystack=noise)", "--model=short", "--samples=1"),
        *("--budget=48", "--chunk=64", "--renumber", "--output=run", "--max-new-tokens=3"),
    )
    assert status == 0, said
    (record,) = tmp_path.glob("run/records/*/*.json")
    full, renumbered = json.loads(record.read_text())["outcomes"].values()
    assert "past the model's context" in full["failure"]
    assert (renumbered["kept_tokens"], renumbered["prompt_tokens"] > 600) == (48, True)


def test_a_saved_document_keeps_the_meaning_that_it_was_saved_under(
    model, tokenizer, tmp_path, monkeypatch
):
    Reader(model, tokenizer, budget=48).read(TEXT).save(tmp_path / "saved")
    assert Saved(tmp_path / "saved").policy == "auto"
    monkeypatch.setattr("kvsift.eviction.scorers.Auto.stands_for", "trail")
    assert Saved(tmp_path / "saved").policy == "linger"
