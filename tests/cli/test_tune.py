"""`kvsift tune`, and the inputs that `eval` shares with it."""

import json
import random
from pathlib import Path

import pytest
import torch

from kvsift import Reader
from kvsift.cli.tune import ladder
from kvsift.evaluate.tasks import written_questions
from kvsift.paged.engine import PagedEngine
from kvsift.paged.prefill import Prefill
from kvsift.report.advice import Advice, BudgetResult, Changed
from support.evaluating import records, write_lines
from support.scripted import ANSWER, scripted

TEXT = "The spare key is under the blue pot, and the boiler burns pellets. " * 3
QUESTIONS = ["Where is it?", "What burns?", "Why?"]


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing would take most of these tests' time, and the report's tests cover it."""
    monkeypatch.setattr("kvsift.report.run_page.run_plots", lambda _: {})


@pytest.fixture
def inputs(command):
    Path("notes.txt").write_text(TEXT)
    Path("questions.txt").write_text("\r\n\r\n".join(QUESTIONS))
    return "notes.txt", "--questions=questions.txt", "--max-new-tokens=4", "--output=run"


def rung(budget, misses, examples):
    sizes = {"cache_bytes": budget, "held_bytes": budget, "full_bytes": 9999}
    return BudgetResult(
        budget=str(budget), examples=examples, changed=[Changed("", "", "")] * misses, **sizes
    )


def test_a_document_is_prefilled_once_and_each_answer_is_the_readers(
    command, inputs, saved_model, model, tokenizer, monkeypatch
):
    read = []

    def noting(self, real=Prefill.run_partial):
        read.append(len(self.job.prompt.ids) - (self.job.start.length if self.job.start else 0))
        return real(self)

    monkeypatch.setattr(Prefill, "run_partial", noting)
    status, out, err = command("tune", *inputs, "--model", saved_model, "--json")
    assert status == 0, err
    assert [count > len(TEXT) for count in read] == [True, False, False, False]
    assert [own["budget"] for own in json.loads(out)["budgets"]] == ["64", "96", "128", "192"]
    for record, question in zip(records(), QUESTIONS, strict=True):
        expected = Reader(model, tokenizer, budget=64).ask(TEXT.strip(), question, max_new_tokens=4)
        assert record["outcomes"]["auto@64"]["output"] == expected.text


def save_scripted(*scripts):
    model, tokenizer = scripted(*scripts)
    for part in (model, tokenizer):
        part.save_pretrained("model")
    return tokenizer


def write_log(path, openings):
    messages = ([{"role": "user", "content": f"{opening} {TEXT[:80]}"}] for opening in openings)
    write_lines(path, [{"messages": each} for each in messages])


TUNE = "tune", "log.jsonl", "--model=model", "--policy=knorm", "--budget=64"


def test_it_advises_once_it_has_enough_and_says_how_many_until_then(command):
    save_scripted()
    write_log("log.jsonl", range(22))
    out = command(*TUNE, "--samples=5")[1]
    assert "cannot tell whether 64 keeps 90%. About 17 more" in out
    assert all(part in out for part in ("Raise --samples", "Give no budget"))
    out = command(*TUNE)[1]
    assert "100% of 22 times (90% to 100%)" in out
    assert "Use: --budget 64 --policy knorm" in out
    assert "Give no budget" not in out


def test_it_advises_the_reading_of_graphkv_that_the_run_measured(command):
    save_scripted()
    write_log("log.jsonl", range(3))
    tune = *TUNE, "--policy=graphkv:knorm", "--rate=0.3"
    assert "--policy graphkv:knorm" in command(*tune)[1]
    # A run from before the reading was recorded measured Eq. 5.
    manifest = json.loads((path := Path("kvsift-tune/run.json")).read_text())
    del manifest["settings"]["graphkv:knorm@64"]["graphkv"]
    path.write_text(json.dumps(manifest))
    assert "--policy 'graphkv(combine=product):knorm'" in command(*tune)[1]


def test_answers_that_begin_alike_are_compared_to_their_ends(command, monkeypatch):
    preamble = [f"w{number:02} " for number in range(35)]
    tokenizer = save_scripted([["3", *preamble, "Yes.", "<|end|>"], ["4", "No.", "<|end|>"]])
    last, wrong = tokenizer.convert_tokens_to_ids([preamble[-1], "No."])

    def wrong_after_a_cut(self, sequences, tokens, decode=PagedEngine.decode):
        output = decode(self, sequences, tokens)
        for row, sequence in enumerate(sequences):
            if sequence.ids[-1] == last and sequence.kv.kept_tokens < sequence.length:
                with torch.inference_mode():
                    output.logits[row, -1, wrong] = 1e6
        return output

    monkeypatch.setattr(PagedEngine, "decode", wrong_after_a_cut)
    write_log("log.jsonl", range(2))
    easy = *TUNE, "--rate=0.3"  # Two answers that stay the same would show this rate.
    found = json.loads(command(*easy, "--json")[1])
    assert found["budget"] is None
    assert [change["found"][-3:] for change in found["budgets"][0]["changed"]] == ["No."] * 2
    assert "full: ... w27 w28 w29 w30 w31 w32 w33 w34 Yes.\n" in command(*easy)[1]
    out = command(*easy, "--max-new-tokens=32", "--output=short")[1]
    assert "cut short on 2 of 2 examples" in out
    assert "Raise --max-new-tokens" in out
    assert "Use:" not in out


def test_only_an_answer_that_ends_and_says_something_supports_a_budget():
    def outcome(output="Yes.", kept=8, cut_short=False, same_next_token=1.0):
        sizes = {"kept_tokens": kept, "cache_bytes": kept, "held_bytes": kept}
        return sizes | {
            "output": output,
            "cut_short": cut_short,
            "same_next_token": same_next_token,
        }

    pairs = [
        (outcome(kept=99), outcome("yes")),
        (outcome(kept=99, cut_short=True), outcome()),
        (outcome(kept=99), outcome(cut_short=True)),
        (outcome(kept=99), {"failure": "out of memory"}),
        (outcome("", kept=99), outcome("")),
        (outcome("5", kept=99), outcome("-5", same_next_token=0.5)),
    ]
    stored = [{"question": "?", "outcomes": {"full": full, "a@8": cut}} for full, cut in pairs]
    found = BudgetResult.of(stored, "a@8", "8")
    assert (found.examples, found.same, found.cut_short, found.failed) == (6, 1, 2, 1)
    assert [change.found for change in found.changed] == ["", "-5"]
    assert found.same_next_token == pytest.approx(0.9)


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_repeated_request_counts_once_and_uses_up_no_sample(command):
    save_scripted()
    write_log("log.jsonl", ["one"] * 20 + ["ONE", "one  ", "two"])
    write_log("copy.jsonl", ["two", "one"])
    found = json.loads(command(*TUNE, "copy.jsonl", "--samples=2", "--json")[1])
    assert (found["budget"], found["budgets"][0]["examples"]) == (None, 2)


@pytest.mark.parametrize("samples", [1, 100])
def test_with_too_few_questions_in_the_file_it_asks_for_more(command, inputs, saved_model, samples):
    Path("questions.txt").write_text("Why?")
    model = "--model", saved_model
    out = command("tune", *inputs, *model, "--budget=64", f"--samples={samples}")[1]
    assert "More questions are needed" in out
    assert "Raise --samples" not in out
    assert "1 example," in out


@pytest.mark.parametrize(
    ("characters", "options", "expected"),
    [
        (980, ["--max-new-tokens=8"], "cut short on 3 of 3"),
        (980, [], "no room for longer answers"),
        (980, ["--max-new-tokens=64"], "Give --max-new-tokens 23 or less"),
        (1100, [], "Tune on a part that fits"),
        (10**6, [], "Tune on a part that fits"),
    ],
)
def test_near_and_past_the_context(command, inputs, saved_model, characters, options, expected):
    Path("notes.txt").write_text("a" * characters)
    _, out, err = command("tune", *inputs[:2], "--model", saved_model, "--budget=64", *options)
    assert expected in out + err
    assert "renumber" not in out + err


@pytest.mark.parametrize(("answer", "is_kept"), [("Under the blue pot.", True), (ANSWER, False)])
def test_the_run_keeps_the_written_questions_that_the_text_answers(command, answer, is_kept):
    # The template's last token tells a request for a question from the question itself.
    template = "{{ messages[-1].content }}{{ 1 if 'Write one' in messages[-1].content else 2 }}"
    scripts = [["1", "1. Where is the spare key?", "<|end|>"], ["2", answer, "<|end|>"]]
    save_scripted(scripts, template)
    Path("notes.md").write_text(TEXT)
    status, out, err = command(
        "eval", "notes.md", "--model=model", "--budget=64,512", "--samples=1", "-o", "run"
    )
    kept = [path.read_text() for path in Path("run").glob("questions-*")]
    assert (status == 0, kept) == (is_kept, ["Where is the spare key?\n"] * is_kept), err
    assert ("auto@512 evicted nothing from 1 of 1" in out) == is_kept
    assert "auto@64 evicted nothing" not in out


@pytest.mark.parametrize(
    ("written", "question"),
    [
        ("Who signed the U.S. Constitution?", "Who signed the U.S. Constitution?"),
        ('Sure!\n**Question:** "Who left at 10:30?" Or who stayed?', "Who left at 10:30?"),
        ("2) ¿Dónde está la llave?", "¿Dónde está la llave?"),
        ("钥匙在哪里\uff1f", "钥匙在哪里\uff1f"),
        ("Constitution?", None),
        ("The key is under the pot.", None),
    ],
)
def test_a_written_question_is_taken_whole(written, question):
    assert written_questions.question_in(written) == question


@pytest.mark.parametrize(
    ("question", "answer", "is_kept"),
    [
        ("What does the boiler burn?", "The boiler burns pellets. Many modern homes do.", True),
        ("Where is the spare key?", "1. Under the blue pot", True),
        ("What does the boiler burn?", "The boiler burns.", False),
        ("Who built the boiler?", "The text does not mention its builder.", False),
        ("When did the boiler burn?", "It burned spare blue pellets in 1774.", False),
        ("Which planet has seventeen moons?", "The blue pot.", False),
    ],
)
def test_a_question_needs_an_answer_from_its_passage(question, answer, is_kept):
    is_about = written_questions.is_about(TEXT, question)
    assert (is_about and written_questions.is_taken_from(TEXT, question, answer)) == is_kept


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
