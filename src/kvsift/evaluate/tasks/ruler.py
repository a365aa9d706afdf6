"""RULER's 13 tasks (Hsieh et al., 2024).

The tasks have RULER's parameters and metrics, and new wording.
"""

import dataclasses
import math
import random
import string
import uuid
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import NOISE, Prose, among, checked_length, english, sized
from kvsift.evaluate.tasks.source import DataSet, Source, converted, text, texts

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


@dataclasses.dataclass(frozen=True)
class Needles:
    filler: str = "prose"
    """The haystack: "prose", "noise", or "needles", which are distractors with other keys."""
    key: str = "word"
    value: str = "number"
    keys: int = 1
    values: int = 1
    """The number of values for each key."""
    queries: int = 1

    def example(
        self, seed: str, prose: Prose | None, units: int, depth: float | None = None
    ) -> Example:
        rng, keys = random.Random(seed), dict[str, list[str]]()
        while len(keys) < self.keys:
            keys[_draw(self.key, rng)] = [_draw(self.value, rng) for _ in range(self.values)]
        needles = [self._sentence(key, value) for key, values in keys.items() for value in values]
        rng.shuffle(needles)
        queried = rng.sample(list(keys), self.queries)
        if prose is not None:
            placed = [(rng.random() if depth is None else depth, needle) for needle in needles]
            text = prose.around(placed, units, rng.random())
        else:
            text = among(self._lines(seed, units, set(keys)), needles, rng)
        answers = tuple(value for key in queried for value in keys[key])
        what, verb = (self.value, "is") if len(answers) == 1 else (f"{self.value}s", "are")
        subject = f"the special magic {what} for {', '.join(queried)}"
        return Example(
            context=f"Read this text, and remember the special magic {what} in it.\n{text}\n",
            question=f"According to the text, what {verb} {subject}?",
            prefix=f"T{subject[1:]} {verb}:",
            answers=answers,
            metric="share-found",
            max_new_tokens=128,
        )

    def _sentence(self, key: str, value: str) -> str:
        return f"One special magic {self.value} for {key} is: {value}."

    def _lines(self, seed: str, count: int, taken: set[str]) -> list[str]:
        if self.filler == "noise":
            return [NOISE] * count
        rng = random.Random(f"{seed} filler")
        pairs = ((_draw(self.key, rng), _draw(self.value, rng)) for _ in range(count))
        return [self._sentence(key, value) for key, value in pairs if key not in taken]


def _draw(kind: str, rng: random.Random) -> str:
    if kind == "word":
        return f"{rng.choice(english('adjective'))}-{rng.choice(english('noun'))}"
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


_NEEDLE_KINDS = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles(),
    "niah_single_3": Needles(value="uuid"),
    "niah_multikey_1": Needles(keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", key="uuid", value="uuid"),
    "niah_multivalue": Needles(values=4),
    "niah_multiquery": Needles(keys=4, queries=4),
}
TASKS = (*_NEEDLE_KINDS, "vt", "cwe", "fwe", "qa_1", "qa_2")


def ruler(
    source: Source, name: str, length: int | None = None, haystack: str | None = None
) -> list[Example]:
    length = checked_length(source, length)
    if name.startswith("qa"):
        return _questions(source, name, length)
    kind = _NEEDLE_KINDS.get(name)
    prose = Prose.of(source, haystack) if kind and kind.filler == "prose" else None

    def build(number: int, units: int) -> Example:
        if kind:
            return kind.example(f"{source.seed} {name} {number}", prose, units)
        make = {"vt": _variables, "cwe": _common_words, "fwe": _frequent_words}[name]
        return make(source.rng(name, number), units, length)

    return [sized(source, partial(build, n), length, f"ruler/{name}") for n in source.numbers]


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
    # The counts follow Zipf's law with an exponent of 2. The first rank is noise.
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


def _questions(source: Source, name: str, length: int) -> list[Example]:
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

    chosen = list(islice(filter(fits, questions), len(source.numbers)))
    if not chosen:
        raise KvsiftError(f"No question of ruler/{name} fits a length of {length:,}.")
    builds = (partial(with_others, question, number) for number, question in enumerate(chosen))
    return [sized(source, build, length, f"ruler/{name}") for build in builds]
