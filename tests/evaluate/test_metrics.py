"""Scores and their intervals. Expected values follow from the official rules."""

import random

import pytest

from kvsift.evaluate.example import Example
from kvsift.evaluate.metrics import score
from kvsift.report.intervals import across_tasks, difference_of, score_of

CLASSES = ("sea", "green", "sea green boat", "car")


@pytest.mark.parametrize(
    ("metric", "output", "answers", "expected"),
    [
        ("f1", "The old, OLD mill!", ["an old mill", "barn"], 0.8),
        ("f1", "well-known", ["well known"], 0),
        ("f1", "a", ["the"], 0),
        ("f1-first-line", "\nParis\nLyon", ["Paris"], 1),
        ("rouge-l", "cats chase small mice", ["cats eat mice"], 4 / 7),
        ("rouge-l", "", ["cats"], 0),
        ("rouge-l", ". .", ["cats"], 0),
        ("rouge-l-first-line", "cats eat\ndogs", ["cats eat"], 1),
        ("classes", "car or sea\ngreen", ["car"], 0.5),
        ("classes", "green boat", ["car"], 0),
        ("classes", "sea green boat", ["sea green boat"], 0.5),
        ("share-of-numbers", "12, or 3, or 012", ["12"], 1 / 3),
        ("share-of-numbers", "Paragraph 7", ["Paragraph 7"], 1),
        ("code", "```\n# so\nabcd\nabcx", ["abcx"], 0.75),
        ("code", "abc", ["abx"], 0.67),
        ("any-found", "In PARIS.", ["Lyon", "Paris"], 1),
        ("share-found", "1, 22 and 4", ["1", "2", "3", "4"], 0.75),
        ("number", "3 + 4 = $1,200.0.", ["1200"], 1),
        ("number", "1200, less 9-5", ["5"], 1),
        ("number", "It is -5", ["5"], 0),
        ("number", "none", ["5"], 0),
        ("contains", "It's under Ann\u2019s blue-green POT.", ["ann's blue green pot"], 1),
        ("contains", "I know: 1,200 or 4.5", ["no", "200", "4"], 0),
        ("contains", "About $1,200.", ["1200"], 1),
        ("contains", "答案是北京。", ["北京"], 1),
        ("contains", "anything", ["?"], 0),
        ("exact", " Paris. ", ["paris"], 1),
        ("exact", "In Paris", ["paris"], 0),
        ("contains", "anything", [], None),
        ("contains", "It fell to -5.", ["5"], 0),
        ("contains", "It fell to \u22125.", ["-5"], 1),
        ("contains", "温度是-5度", ["5"], 0),
        ("contains", "From 1990\u20131995, 5%-10%", ["1995 5% 10%"], 1),
        ("contains", "Steps:\n- 5 eggs", ["5"], 1),
        ("contains", "In C++17 or C#.", ["C"], 0),
        ("contains", "In **C++17**, or `C#`.", ["c++ 17 or c#"], 1),
        ("number", "It is \u22125", ["-5"], 1),
        ("f1", "-5", ["5"], 1),
        ("f1", "C#", ["C++"], 1),
        ("any-found", "-5", ["5"], 1),
    ],
)
def test_metrics(metric, output, answers, expected):
    example = Example(context="", question="", answers=answers, metric=metric, classes=CLASSES)
    assert score(output, example) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("-5", "5", False),
        ("C#", "C++", False),
        ("$5", "\u20ac5", False),
        ("-$5", "$5", False),
        ("5%", "5", False),
        (".5", "5", False),
        ("x < 3", "x > 3", False),
        ("a != b", "a = b", False),
        ("2 * 3", "2 / 3", False),
        ("10\u2076", "10", False),
        ("\u22125", "-5", True),
        ("-$1,200", "$-1200", True),
        ("30 °C.", "30°c", True),
        ("# **Well-known**, `ls`!", "well known ls", True),
    ],
)
def test_signs_and_symbols_count_but_punctuation_does_not(one, other, is_same):
    example = Example(context="", question="", answers=(other,), metric="exact")
    assert score(one, example) == is_same


def test_one_method_serves_whole_and_partial_scores():
    same, near = difference_of([(0.5, 0.5)] * 2), difference_of([(0.51, 0.5), (0.5, 0.5)])
    assert same == pytest.approx((0, -0.693, 0.693), abs=1e-3)
    assert near == pytest.approx(same, abs=0.01)
    assert score_of([1, 1, 0.999]) == pytest.approx(score_of([1, 1, 1]), abs=0.01)


def test_known_intervals():
    assert score_of([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert score_of([0.2, 0.4, 0.3]) == pytest.approx((0.3, 0.1286, 0.6960), abs=1e-4)
    assert score_of([0.5]) == pytest.approx((0.5, 0.1033, 0.8967), abs=1e-4)
    assert score_of([1] * 7).low < 0.7
    assert difference_of([(1, 1)] * 7).low < -0.2


@pytest.mark.parametrize("graded", [False, True])
def test_intervals_cover_the_truth_and_pairing_narrows_them(graded):
    draws, covered, covered_mean = random.Random(0), 0, 0

    def pair():
        base = draws.choice([0, 0.5, 1] if graded else [0, 1])
        return base * (draws.random() < 0.8), base

    truth = -0.1
    for _ in range(400):
        tasks = [[pair() for _ in range(40)] for _ in range(3)]
        one, *_ = estimates = [difference_of(pairs) for pairs in tasks]
        mean = across_tasks(estimates)
        covered += one.low <= truth <= one.high
        covered_mean += mean.low <= truth <= mean.high
    assert 0.92 < covered / 400 < 0.995
    assert 0.92 < covered_mean / 400 < 0.995
    unpaired = score_of([first for first, _ in tasks[0]])
    assert mean.high - mean.low < one.high - one.low < 1.4 * (unpaired.high - unpaired.low)
