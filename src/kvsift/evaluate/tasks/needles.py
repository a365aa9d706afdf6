"""Needle-in-a-haystack tasks: the classic grid of length and depth, and RULER's eight kinds."""

import dataclasses
import random
import uuid
from dataclasses import dataclass
from functools import partial

from kvsift.errors import require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.haystack import NOISE, Prose, among, checked_length, english, sized
from kvsift.evaluate.tasks.source import Source

_GRID_ANSWER = 16  # Tokens: seven digits, each perhaps a token, and some slack.


@dataclass(frozen=True)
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


RULER_KINDS = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles(),
    "niah_single_3": Needles(value="uuid"),
    "niah_multikey_1": Needles(keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", key="uuid", value="uuid"),
    "niah_multivalue": Needles(values=4),
    "niah_multiquery": Needles(keys=4, queries=4),
}


def needle(
    source: Source,
    length: int | None = None,
    lengths: int = 4,
    depths: int = 5,
    haystack: str | None = None,
) -> list[Example]:
    """Returns a grid of `lengths` even steps up to `length`, by `depths` needle positions."""
    length = checked_length(source, length)
    require_count("lengths", lengths, 1)
    require_count("depths", depths, 1)
    prose, examples = Prose.of(source, haystack), []
    percents = [100 * n // (depths - 1) for n in range(depths)] if depths > 1 else [50]
    cells = [(length * n // lengths, depth) for n in range(1, lengths + 1) for depth in percents]
    source.rng("needle").shuffle(cells)  # Otherwise a small sample would be all short prompts.

    def build(number: int, tokens: int, depth: int, units: int) -> Example:
        example = Needles().example(f"{source.seed} needle {number}", prose, units, depth / 100)
        facets = {"length": tokens, "depth": depth}
        return dataclasses.replace(example, max_new_tokens=_GRID_ANSWER, facets=facets)

    for number in range(source.samples or len(cells)):
        tokens, depth = cells[number % len(cells)]
        examples.append(sized(source, partial(build, number, tokens, depth), tokens, "needle"))
    return examples
