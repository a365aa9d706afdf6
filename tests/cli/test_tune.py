"""`kvsift tune`, and the inputs that `eval` shares with it."""

import json
import random
from pathlib import Path

import pytest

from kvsift import Reader
from kvsift.cli.tune import ladder
from kvsift.engine.shared_prefill import SharedPass
from kvsift.report.advice import Advice, Changed, Rung
from support.evaluating import records
from support.scripted import scripted

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 3
QUESTIONS = ["Where is it?", "What burns?", "Why?"]


@pytest.fixture
def inputs(command):
    Path("notes.txt").write_text(TEXT)
    Path("questions.txt").write_text("\r\n\r\n".join(QUESTIONS))
    return "notes.txt", "--questions=questions.txt", "--max-new-tokens=4", "--output=run"


def rung(budget, misses, examples):
    sizes = {"cache_bytes": budget, "held_bytes": budget, "full_bytes": 9999}
    return Rung(
        budget=str(budget), examples=examples, changed=[Changed("", "", "")] * misses, **sizes
    )


def test_a_document_is_prefilled_once_and_each_answer_is_the_readers(
    command, inputs, saved_model, model, tokenizer, monkeypatch
):
    read = []

    def noting(self, layer, query, *rest, real=SharedPass.__call__):
        read.extend([query.shape[2]] * (layer == 0))
        return real(self, layer, query, *rest)

    monkeypatch.setattr(SharedPass, "__call__", noting)
    status, out, err = command("tune", *inputs, "--model", saved_model, "--json")
    assert status == 0, err
    assert [count > len(TEXT) for count in read] == [True, False, False, False]
    assert [own["budget"] for own in json.loads(out)["budgets"]] == ["64", "96", "128", "192"]
    for record, question in zip(records(), QUESTIONS, strict=True):
        expected = Reader(model, tokenizer, budget=64).ask(TEXT.strip(), question, max_new_tokens=4)
        assert record["outcomes"]["auto@64"]["output"] == expected.text


def test_it_advises_once_it_has_enough_and_says_how_many_until_then(command):
    for part in scripted():
        part.save_pretrained("model")
    rows = [{"messages": [{"role": "user", "content": f"{n} {TEXT[:80]}"}]} for n in range(22)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tune = "tune", "log.jsonl", "--model=model", "--policy=knorm"
    assert "cannot tell whether 64 keeps 90%. About 17 more" in command(*tune, "--samples=5")[1]
    out = command(*tune)[1]
    assert "100% of 22 times (90% to 100%)" in out
    assert "Use: --budget 64 --policy knorm" in out


def test_the_model_writes_the_questions_and_the_run_keeps_them(command):
    for part in scripted([["3", "1. Where is the key?", "<|end|>"]]):
        part.save_pretrained("model")
    Path("notes.md").write_text(TEXT)
    status, out, err = command(
        "eval", "notes.md", "--model=model", "--budget=64,512", "--samples=1", "-o", "run"
    )
    assert status == 0, err
    assert [own.read_text() for own in Path("run").glob("questions-*")] == ["Where is the key?\n"]
    assert "auto@512 evicted nothing from 1 of 1" in out
    assert "auto@64 evicted nothing" not in out


def test_a_budget_below_one_that_fails_is_not_advised():
    advice = Advice.of([rung(64, 0, 100), rung(128, 30, 100), rung(256, 2, 100)], 0.9)
    assert (advice.safe.budget, advice.unsure) == ("256", None)
    assert rung(64, 5, 100).interval == pytest.approx((0.9092, 0.9755), abs=1e-4)


def test_a_budget_just_short_of_the_rate_is_advised_in_under_a_tenth_of_trials():
    draws, rates = random.Random(0), dict.fromkeys(map(int, ladder(32, 2000)), 0.899)

    def is_advised():
        misses = {
            budget: sum(draws.random() > rate for _ in range(100)) for budget, rate in rates.items()
        }
        return Advice.of([rung(budget, count, 100) for budget, count in misses.items()], 0.9).safe

    assert 0 < sum(bool(is_advised()) for _ in range(300)) < 30


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--rate=1", "--rate must be"),
        ("--policy=full", "one policy"),
        ("--questions=no.txt", "Cannot read no.txt"),
    ],
)
def test_it_refuses_before_the_weights_load(
    command, inputs, saved_model, no_weights, option, cause
):
    assert cause in command("tune", *inputs, "--model", saved_model, option)[2]
