"""Scores answers from 0 to 1. LongBench's and RULER's metrics match the official ones exactly."""

import re
import string
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from difflib import SequenceMatcher

from kvsift.evaluate.example import Example
from kvsift.evaluate.words import MINUS_SIGNS, NUMBER, holds_words, same_words

Metric = Callable[[str, Example], float]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _best(compare: Callable[[str, str], float]) -> Metric:
    return lambda output, example: max(compare(output, answer) for answer in example.answers)


def _first_line(metric: Metric) -> Metric:
    return lambda output, example: metric(output.lstrip("\n").split("\n")[0], example)


def _f1(output: str, answer: str) -> float:
    actual, expected = (
        Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
        for text in (output, answer)
    )
    return 2 * (actual & expected).total() / max(1, actual.total() + expected.total())


def _rouge_l(output: str, answer: str) -> float:
    from rouge import Rouge

    # Rouge raises on a text with no sentence, and on one too long for its recursion.
    with suppress(ValueError, RecursionError):
        return Rouge(metrics=["rouge-l"]).get_scores(output, answer)[0]["rouge-l"]["f"]
    return 0.0


def _classes(output: str, example: Example) -> float:
    def against(output: str, answer: str) -> float:
        predicted, removed = [], False
        for label in (label for label in example.classes if label in output):
            # The official scorer removes labels that are substrings of the answer. It does so
            # while iterating, so it never removes the label after a removed one.
            removed = not removed and label in answer and label != answer
            predicted += [] if removed else [label]
        return (answer in predicted) / max(1, len(predicted))

    return _best(against)(output, example)


def _share_of_numbers(output: str, answer: str) -> float:
    numbers = re.findall(r"\d+", output)
    return numbers.count(answer.removeprefix("Paragraph ")) / max(1, len(numbers))


def _code(output: str, answer: str) -> float:
    lines = output.lstrip("\n").split("\n")
    line = next((line for line in lines if not re.search("`|#|//", line)), "")
    return round(100 * SequenceMatcher(None, line, answer).ratio()) / 100


def _contains(output: str, answer: str) -> float:
    return float(answer.lower() in output.lower())


def _share_of_words(output: str, answer: str) -> float:
    actual, expected = (set(re.findall(r"\w+", text.lower())) for text in (output, answer))
    return len(actual & expected) / len(expected)


def _last_number(output: str, answer: str) -> float:
    actual, expected = (NUMBER.findall(text.translate(MINUS_SIGNS)) for text in (output, answer))
    if not (actual and expected):
        return 0.0
    return float(Decimal(actual[-1].replace(",", "")) == Decimal(expected[-1].replace(",", "")))


FOR_USER_DATA: dict[str, Metric] = {
    "contains": _best(lambda output, answer: float(holds_words(output, answer))),
    "exact": _best(lambda output, answer: float(same_words(answer, output))),
    "f1": _best(_f1),
    "rouge-l": _best(_rouge_l),
    "number": _best(_last_number),
}
METRICS: dict[str, Metric] = FOR_USER_DATA | {
    "f1-first-line": _first_line(_best(_f1)),
    "rouge-l-first-line": _first_line(_best(_rouge_l)),
    "classes": _first_line(_classes),
    "share-of-numbers": _best(_share_of_numbers),
    "share-of-words": _best(_share_of_words),
    "code": _best(_code),
    "any-found": _best(_contains),
    "share-found": lambda text, e: sum(_contains(text, a) for a in e.answers) / len(e.answers),
    "choice": lambda output, example: float(output in example.answers),
}


def score(output: str, example: Example) -> float | None:
    """Scores `output` by the example's metric. Returns None if the example has no answers."""
    return METRICS[example.metric](output, example) if example.answers else None
