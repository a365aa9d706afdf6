"""NameIndex and MiddleMatch, from the study of full repetition (arXiv 2512.14982)."""

import random
from collections import defaultdict

from kvsift.errors import KvsiftError, require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import GENERATED_SAMPLES, Source

_GIVEN = (
    "Alice Bruno Carla David Elena Felix Grace Henry Irene Jonas Karen Louis Maria Nadia Oscar "
    "Paula Rosa Simon Tessa Victor Wendy Yusuf Amir Bianca Chen Dora Emil Fatima Hugo Ivan"
)
_FAMILY = (
    "Adams Baker Costa Dunn Evans Fischer Garcia Hill Ito Jensen Khan Lopez Meyer Novak Olsen "
    "Patel Quinn Rossi Silva Turner Vance Walsh Young Zhang Brooks Clarke Diaz Ford Gupta Hayes"
)
_NAMES = [f"{given} {family}" for given in _GIVEN.split() for family in _FAMILY.split()]


def _example(names: list[str], question: str, answer: str) -> Example:
    return Example(
        context=f"Here is a list of names:\n{', '.join(names)}\n\n",
        question=f"{question} Reply with that name alone.",
        prefix="The name is",
        answers=(answer,),
        max_new_tokens=max(len(name) for name in _NAMES) // 2 + 2,
    )


def _require_names(what: str, count: int, minimum: int) -> None:
    require_count(what, count, minimum)
    if count > len(_NAMES):
        raise KvsiftError(f"{what} must be at most {len(_NAMES)}, not {count}.")


def name_index(source: Source, names: int = 50, index: int = 25) -> list[Example]:
    require_count("index", index, 1)
    _require_names("names", names, index)
    samples = range(source.samples or GENERATED_SAMPLES)
    lists = (source.rng("name-index", n).sample(_NAMES, names) for n in samples)
    question = f"Which name is number {index} in the list?"
    return [_example(listed, question, listed[index - 1]) for listed in lists]


def middle_match(source: Source, names: int = 40, distinct: int = 10) -> list[Example]:
    require_count("names", names, 3)
    _require_names("distinct", distinct, 3)

    def example(rng: random.Random) -> Example:
        for _ in range(100):
            listed = rng.choices(rng.sample(_NAMES, distinct), k=names)
            between = defaultdict(set)
            for before, name, after in zip(listed, listed[1:], listed[2:], strict=False):
                between[frozenset((before, after))].add((before, name, after))
            # A pair needs one answer in either order, which differs from both of its names.
            unique = [triple for triple, *others in between.values() if not others]
            if unambiguous := [triple for triple in unique if len(set(triple)) == 3]:
                before, name, after = rng.choice(unambiguous)
                question = f"Which name stands directly between {before} and {after}?"
                return _example(listed, question, name)
        raise KvsiftError(f"Among {names} of {distinct} names, no pair has a single one between.")

    samples = range(source.samples or GENERATED_SAMPLES)
    return [example(source.rng("middle-match", n)) for n in samples]
