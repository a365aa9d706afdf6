"""Scores from 0 to 1. LongBench's and RULER's give their official values, quirks included."""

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
    said, wanted = (
        Counter(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
        for text in (output, answer)
    )
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())


def _rouge_l(output: str, answer: str) -> float:
    from rouge import Rouge

    # It raises on a text with no sentence, and on one too long for its recursion.
    with suppress(ValueError, RecursionError):
        return Rouge(metrics=["rouge-l"]).get_scores(output, answer)[0]["rouge-l"]["f"]
    return 0.0


def _classes(output: str, example: Example) -> float:
    def against(output: str, answer: str) -> float:
        named, spared = [], False
        for label in (label for label in example.classes if label in output):
            # A label that is part of the answer does not count, unless it follows one that did
            # not: the official scorer removes from the list that it is walking.
            spared = not spared and label in answer and label != answer
            named += [] if spared else [label]
        return (answer in named) / max(1, len(named))

    return _best(against)(output, example)


def _share_of_numbers(output: str, answer: str) -> float:
    numbers = re.findall(r"\d+", output)
    return numbers.count(answer.removeprefix("Paragraph ")) / max(1, len(numbers))


def _code(output: str, answer: str) -> float:
    lines = output.lstrip("\n").split("\n")
    line = next((line for line in lines if not re.search("`|#|//", line)), "")
    return round(100 * SequenceMatcher(None, line, answer).ratio()) / 100


def _found(output: str, answer: str) -> float:
    return float(answer.lower() in output.lower())


def _last_number(output: str, answer: str) -> float:
    said, wanted = (NUMBER.findall(text.translate(MINUS_SIGNS)) for text in (output, answer))
    if not (said and wanted):
        return 0.0
    return float(Decimal(said[-1].replace(",", "")) == Decimal(wanted[-1].replace(",", "")))


FOR_OWN_DATA: dict[str, Metric] = {
    "contains": _best(lambda output, answer: float(holds_words(output, answer))),
    "exact": _best(lambda output, answer: float(same_words(answer, output))),
    "f1": _best(_f1),
    "rouge-l": _best(_rouge_l),
    "number": _best(_last_number),
}
METRICS: dict[str, Metric] = FOR_OWN_DATA | {
    "f1-first-line": _first_line(_best(_f1)),
    "rouge-l-first-line": _first_line(_best(_rouge_l)),
    "classes": _first_line(_classes),
    "share-of-numbers": _best(_share_of_numbers),
    "code": _best(_code),
    "any-found": _best(_found),
    "share-found": lambda said, e: sum(_found(said, a) for a in e.answers) / len(e.answers),
    "choice": lambda output, example: float(output in example.answers),
}


def score(output: str, example: Example) -> float | None:
    """None for an example with no labels."""
    return METRICS[example.metric](output, example) if example.answers else None
