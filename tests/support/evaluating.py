"""Examples, data and runs to test the evaluation with."""

import csv
import json
import random
from pathlib import Path

import pytest

from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks import catalogue
from kvsift.evaluate.tasks.source import Source
from kvsift.text.prompts import Prompts
from support.repeating import QUESTION, TEXT

EXAMPLE = Example(context=f"{TEXT}\n\n", question=QUESTION, answers=("x",), max_new_tokens=5)


def tasks_of(tokenizer, *names, context=None, **more):
    source = Source(prompts=Prompts(tokenizer), context=context, **more)
    return catalogue.load(catalogue.named([*map(str, names)]), source, "contains", None)


def write_lines(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_questions(path="mine.csv", count=4):
    draws = random.Random(0)
    with Path(path).open("w", newline="") as file:
        contexts = ("".join(draws.choices("abcdefgh ijklmnopq", k=70 + n)) for n in range(count))
        rows = [(context, f"What is {n}?", "a") for n, context in enumerate(contexts)]
        csv.writer(file).writerows([("context", "question", "answers"), *rows])


def records(run="run"):
    paths = sorted(Path(run).glob("records/*/*.json"))
    return [json.loads(path.read_text()) for path in paths]


def assert_same_outcomes(actual, expected):
    assert actual.keys() == expected.keys()
    for label, outcome in actual.items():
        assert outcome == pytest.approx(expected[label], abs=1e-4), label


def assert_same_records(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one | {"outcomes": None} == other | {"outcomes": None}
        assert_same_outcomes(one["outcomes"], other["outcomes"])
