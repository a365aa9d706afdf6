"""Makes the filler text of generated tasks, and sizes a prompt to a number of tokens."""

import json
import random
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from itertools import cycle, islice

from kvsift.errors import KvsiftError, require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import DataSet, Source, converted, text
from kvsift.io.text_files import read_text

DEFAULT_LENGTH = 4096
NOISE = "The river is wide. The hill is steep. The road is long. On we walk. Out and home again."

_ESSAYS = DataSet(("paul_graham_essays",), ("text",), "baber/paul_graham_essays", split="train")
_LONGEST_SENTENCE = 60  # A sentence of more words is split, to keep a needle near its depth.
_SENTENCE_END = re.compile(r"(?<!\bMr)(?<!\bMrs)(?<!\bDr)(?<!\bSt)[.!?][\"'\u201d\u2019]?$")


@cache
def english(kind: str) -> list[str]:
    """Returns the nouns, adjectives or verbs that RULER draws from."""
    listing = files("wonderwords").joinpath(f"assets/{kind}list.txt").read_text("utf-8")
    return sorted({word for word in listing.splitlines() if word.isascii() and word.isalpha()})


class Prose:
    def __init__(self, prose: str) -> None:
        self._words = prose.split()
        self._starts = _sentence_starts(self._words)

    @classmethod
    def of(cls, source: Source, haystack: str | None) -> "Prose":
        """Loads a file, or "noise". The default is prose from the data folder, or else the Hub."""
        if (cls, haystack) not in source.cache:
            prose = NOISE if haystack == "noise" else _prose(source, haystack)
            source.cache[cls, haystack] = cls(prose)
        return source.cache[cls, haystack]

    def around(self, needles: Sequence[tuple[float, str]], count: int, offset: float) -> str:
        """Returns `count` words, with each (depth, needle) inserted between sentences.

        `offset` is where the words start, as a fraction of the prose. `depth` is a fraction too.
        """
        first = self._starts[int(offset * len(self._starts))]
        words = list(islice(cycle(self._words), first, first + count))
        boundaries = _sentence_starts(words)
        for depth, needle in sorted(needles, reverse=True):
            index = int(depth * count)
            boundary = boundaries[bisect_right(boundaries, index) - 1]
            words.insert(boundary if index - boundary < _LONGEST_SENTENCE else index, needle)
        return " ".join(words)


def _sentence_starts(words: Sequence[str]) -> list[int]:
    return [0, *(index for index, word in enumerate(words[:-1], 1) if _SENTENCE_END.search(word))]


def _prose(source: Source, file: str | None) -> str:
    if file is not None:
        return read_text(str(file))
    for path in source.files(lambda path: path.name == "PaulGrahamEssays.json"):
        essays = [(str(path), read_text(str(path)))]
        return next(converted(essays, lambda data, _: text(json.loads(data)["text"])))
    if books := source.files(lambda path: path.suffix == ".txt"):
        return read_text(str(max(books, key=lambda path: path.stat().st_size)))
    try:
        return " ".join(converted(source.rows_of(_ESSAYS), lambda row, _: text(row["text"])))
    except KvsiftError as error:
        raise KvsiftError(
            f"There is no haystack: give the task one, as in needle(haystack=book.txt) or "
            f"needle(haystack=noise). {error}"
        ) from error


def among(lines: list[str], needles: Sequence[str], rng: random.Random) -> str:
    """Inserts the needles among the lines at random depths, keeping their order."""
    depths = sorted(rng.random() for _ in needles)
    places = [int(depth * (len(lines) + 1)) for depth in depths]
    for place, needle in reversed(list(zip(places, needles, strict=True))):
        lines.insert(place, needle)
    return "\n".join(lines)


def checked_length(source: Source, length: int | None) -> int:
    if length is None:
        return min(DEFAULT_LENGTH, source.context or DEFAULT_LENGTH)
    require_count("length", length, 1)
    if source.context is not None and length > source.context:
        raise KvsiftError(
            f"The length {length:,} is past the model's context of {source.context:,}."
        )
    return length


def sized(source: Source, build: Callable[[int], Example], length: int, name: str) -> Example:
    """Returns `build(units)` with about as many units of filler as `length` has room for.

    `length` includes the answer's tokens.
    """
    best = build(0)
    room = length - best.max_new_tokens
    best_units, best_tokens = 0, source.tokens(best)
    if best_tokens > room:
        needed = best_tokens + best.max_new_tokens
        raise KvsiftError(f"{name} needs a length of at least {needed:,}, not {length:,}.")
    too_many, units, base_tokens = length, 16, best_tokens  # A unit is at least a token.
    while room - best_tokens > length // 200 and best_units + 1 < too_many:
        tokens = source.tokens(example := build(units))
        if tokens > room:
            too_many = units
        else:
            best, best_units, best_tokens = example, units, tokens
        # Interpolate, since tokens are nearly linear in units and tokenising is slow.
        guess = int(units * (room - base_tokens) / max(1, tokens - base_tokens))
        fallback = min(best_units + 1 + best_units // 8, (best_units + too_many) // 2)
        units = guess if best_units < guess < too_many else fallback
    return best
