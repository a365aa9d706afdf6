"""RULER's 13 tasks (Hsieh et al., 2024), with its parameters and metrics, and new wording."""

import dataclasses
import math
import random
import string
from collections.abc import Callable
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import NOISE, Prose, among, checked_length, english, sized
from kvsift.evaluate.tasks.needles import RULER_KINDS
from kvsift.evaluate.tasks.source import GENERATED_SAMPLES, DataSet, Source, converted, text, texts

TASKS = (*RULER_KINDS, "vt", "cwe", "fwe", "qa_1", "qa_2")

_HOPS = 4
_COMMON_WORDS = 10
_SQUAD = DataSet(
    ("squad", "squad_v2"),
    ("context", "question", "answers"),
    "rajpurkar/squad_v2",
    None,
    "validation",
)
_HOTPOT = DataSet(
    ("hotpotqa",),
    ("context", "question", "answer"),
    "hotpotqa/hotpot_qa",
    "distractor",
    "validation",
)

Build = Callable[[int, int], Example]
"""Builds an example from its number and its units of filler."""


def ruler(
    source: Source, name: str, length: int | None = None, haystack: str | None = None
) -> list[Example]:
    length, samples = checked_length(source, length), source.samples or GENERATED_SAMPLES
    if name.startswith("qa"):
        build, samples = _questions(source, name, length, samples)
    else:
        build = _generator(source, name, length, haystack)
    return [sized(source, partial(build, n), length, f"ruler/{name}") for n in range(samples)]


def _generator(source: Source, name: str, length: int, haystack: str | None) -> Build:
    if kind := RULER_KINDS.get(name):
        prose = Prose.of(source, haystack) if kind.filler == "prose" else None
        return lambda n, units: kind.example(f"{source.seed} {name} {n}", prose, units)
    make = {"vt": _variables, "cwe": _common_words, "fwe": _frequent_words}[name]
    return lambda n, units: make(source.rng(name, n), units, length)


def _codes(rng: random.Random, letters: str, size: int, number: int) -> list[str]:
    codes: dict[str, None] = {}
    while len(codes) < number:
        codes["".join(rng.choices(letters, k=size))] = None
    return list(codes)


def _with_demo(demo: Example, answer: str, example: Example) -> Example:
    """Puts a solved example before `example`, as a one-shot demonstration."""
    shown = f"{demo.context}{demo.question} {demo.prefix} {answer}\n\n"
    return dataclasses.replace(example, context=shown + example.context)


def _variables(rng: random.Random, units: int, _: int) -> Example:
    def chain(size: int, lines: int) -> Example:
        names = _codes(rng, string.ascii_uppercase, size, _HOPS + 1)
        value = rng.randrange(10**4, 10**5)
        sources = [str(value), *(f"VAR {name}" for name in names[:-1])]
        steps = [f"VAR {name} = {source}" for name, source in zip(names, sources, strict=True)]
        return Example(
            context="Follow the assignments to variables in this text.\n\n"
            f"{among([NOISE] * lines, steps, rng)}\n",
            question=f"Question: Which variables end up with the value {value}?",
            prefix=f"Answer: The {len(names)} variables with the value {value} are:",
            answers=tuple(names),
            metric="share-found",
            max_new_tokens=30,
        )

    demo = chain(3, 3)
    return _with_demo(demo, " ".join(demo.answers), chain(5, units))


def _common_words(rng: random.Random, units: int, length: int) -> Example:
    words = sorted({*english("noun"), *english("adjective"), *english("verb")})
    rng.shuffle(words)
    # A very long list needs more words than there are, so compound words follow.
    size = len(words)
    unused = (words[n % size] + (words[n // size] if n >= size else "") for n in count())

    def listing(others: int, common_repeats: int, other_repeats: int) -> Example:
        common = list(islice(unused, _COMMON_WORDS))
        entries = common * common_repeats + list(islice(unused, others)) * other_repeats
        rng.shuffle(entries)
        return Example(
            context="Some words of this numbered list recur more than the rest. Keep count.\n"
            f"{_numbered(entries)}\n",
            question=f"Question: Which {_COMMON_WORDS} words occur most in that list?",
            prefix=f"Answer: The {_COMMON_WORDS} words that occur most are:",
            answers=tuple(common),
            metric="share-found",
            max_new_tokens=120,
        )

    demo = listing(10, 3, 1) if length < 4096 else listing(30, 10, 3)
    example = listing(units, 6, 1) if length < 4096 else listing(units, 30, 3)
    return _with_demo(demo, _numbered(list(demo.answers)), example)


def _numbered(words: list[str]) -> str:
    return " ".join(f"{number}. {word}" for number, word in enumerate(words, start=1))


def _frequent_words(rng: random.Random, units: int, length: int) -> Example:
    # Zipf's law with an exponent of 2. The first rank is noise.
    codes = ["...", *_codes(rng, string.ascii_lowercase, 6, max(8, length // 50))]
    times = (int((units + 64) / rank**2 / (math.pi**2 / 6)) for rank in count(1))
    entries = [code for code, repeats in zip(codes, times, strict=False) for _ in range(repeats)]
    rng.shuffle(entries)
    return Example(
        context=f"Keep count of each code word in this text. {' '.join(entries)}\n",
        question="Question: The dots aside, which three code words occur most? Give only those.",
        prefix="Answer: The three code words that occur most are:",
        answers=tuple(codes[1:4]),
        metric="share-found",
        max_new_tokens=50,
    )


class _Question(NamedTuple):
    text: str
    answers: tuple[str, ...]
    passages: tuple[str, ...]
    topic: str | None


def _squad(row: Any, _: str) -> _Question:
    answers = texts(row["answers"]["text"]) if row["answers"]["text"] else ()
    return _Question(text(row["question"]), answers, (text(row["context"]),), row.get("title"))


def _hotpot(row: Any, _: str) -> _Question:
    pairs = zip(row["context"]["title"], row["context"]["sentences"], strict=True)
    passages = tuple(f"{title}\n{''.join(sentences)}" for title, sentences in pairs)
    return _Question(text(row["question"]), (text(row["answer"]),), passages, None)


def _questions(source: Source, name: str, length: int, samples: int) -> tuple[Build, int]:
    data_set, convert = (_SQUAD, _squad) if name == "qa_1" else (_HOTPOT, _hotpot)
    all_questions = list(converted(source.rows_of(data_set), convert))
    topics = {passage: row.topic for row in all_questions for passage in row.passages}
    questions = [row for row in all_questions if row.answers]
    source.rng(name).shuffle(questions)
    if len(source.prompts.plain(" ".join(topics)[: 20 * length])) < length:
        raise KvsiftError(f"ruler/{name} has too few passages for a length of {length:,}.")

    def fits(question: _Question) -> bool:
        return source.tokens(with_others(question, 0, 0)) + 32 <= length

    def with_others(question: _Question, number: int, units: int) -> Example:
        rng = source.rng(name, number)
        others = [passage for passage in topics if units and passage not in question.passages]
        rng.shuffle(others)
        others.sort(key=lambda passage: topics[passage] != question.topic)  # Same topic first.
        passages = [*question.passages, *others[:units]]
        rng.shuffle(passages)
        listed = "".join(f"Document {n}:\n{p}\n\n" for n, p in enumerate(passages, start=1))
        instruction = "Answer from these documents, with the answer alone."
        return Example(
            context=f"{instruction}\n\n{listed}",
            question=f"{instruction}\n\nQuestion: {question.text}",
            prefix="Answer:",
            answers=question.answers,
            metric="any-found",
            max_new_tokens=32,
        )

    chosen = list(islice(filter(fits, questions), samples))
    if not chosen:
        raise KvsiftError(f"No question of ruler/{name} fits a length of {length:,}.")
    return lambda number, units: with_others(chosen[number], number, units), len(chosen)
