"""The benchmark that checks tune's advice on questions that it did not see."""

import json
from pathlib import Path

from benchmarks import advice
from benchmarks.verdicts import Verdict
from support.evaluating import write_lines
from support.scripted import scripted


def question(is_same):
    return [Verdict("Keys", "?", "4", "same" if is_same else "changed", 1.0, 9, 4)]


def test_advice_is_checked_on_the_other_half():
    # Of these questions half keep their answers, so a half that shows more leaves fewer.
    counts = advice.held_out([question(number % 2) for number in range(8)])
    assert not counts[0.9]
    assert counts[0.5]["advised"] > counts[0.5]["held"] == 0
    assert not advice.held_out([question(False)] * 60)[0.3]
    always = advice.held_out([question(True)] * 44)
    assert always[0.9] == {"advised": advice.SPLITS, "held": advice.SPLITS}


def test_it_goes_on_from_its_results_when_the_runs_are_gone(command, monkeypatch):
    asked = []

    def tune_here(arguments, **_):
        kept = [argument for argument in arguments[3:] if "int16" not in argument]
        status, out, err = command(*kept, "--json")
        assert status == 0, err
        asked.append(json.loads(out)["budgets"][0]["examples"])

    for part in scripted():
        part.save_pretrained("model")
    monkeypatch.setattr("kvsift.report.run_page.run_plots", lambda _: {})
    monkeypatch.setattr(advice, "MODEL", "model")
    monkeypatch.setattr(advice, "BUDGETS", "40%,70%")
    monkeypatch.setattr(advice, "subprocess", type("Here", (), {"run": tune_here}))
    squad, results, found = Path("squad.jsonl"), Path("advice.csv"), []
    article = {"title": "Keys", "context": "The spare key is under the blue pot. " * 60}
    for runs, questions in [("first", ["Where?"]), ("second", ["Where?", "Which?", "Why?"])]:
        write_lines(squad, [article | {"question": text} for text in questions])
        advice.tune_on("Keys", squad, Path(runs), {verdict.question for verdict in found})
        found = advice.gather(Path(runs), results)
    assert asked == [1, 2]
    assert advice.gather(Path("gone"), results) == found
    assert "| 70% | 3 | 0 | 0 | 100.0% |" in advice.report(found)
    assert "Where" not in results.read_text()
