"""Tasks with short prompts: multiple-choice exams, GSM8K, and look-ups in a list of names."""

import random
from collections import defaultdict
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from kvsift.errors import KvsiftError, require_choice, require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import DataSet, Source, converted, text, texts

Question = tuple[str, tuple[str, ...], int]
"""The question, its options, and the index of the correct one."""


def _arc_style(row: Any) -> Question:
    correct = row["choices"]["label"].index(row["answerKey"])
    return row.get("question_stem") or row["question"], texts(row["choices"]["text"]), correct


def _sciq(row: Any) -> Question:
    options = [row["correct_answer"], *(row[f"distractor{n}"] for n in (1, 2, 3))]
    order = random.Random(text(row["question"])).sample(range(4), 4)
    return row["question"], texts([options[n] for n in order]), order.index(0)


def _medqa(row: Any) -> Question:
    options = row["options"]
    return row["question"], texts(list(options.values())), list(options).index(row["answer_idx"])


_ARC = ("question", "choices", "answerKey")
MULTIPLE_CHOICE: dict[str, tuple[DataSet, Callable[[Any], Question]]] = {
    "arc-challenge": (
        DataSet(("arc_challenge",), _ARC, "allenai/ai2_arc", "ARC-Challenge"),
        _arc_style,
    ),
    "arc-easy": (DataSet(("arc_easy",), _ARC, "allenai/ai2_arc", "ARC-Easy"), _arc_style),
    "openbookqa": (
        DataSet(("openbookqa",), ("question_stem", "choices"), "allenai/openbookqa", "main"),
        _arc_style,
    ),
    "sciq": (DataSet(("sciq",), ("question", "correct_answer"), "allenai/sciq"), _sciq),
    "mmlu": (
        DataSet(("mmlu",), ("question", "choices", "answer"), "cais/mmlu", "all"),
        lambda row: (row["question"], texts(row["choices"]), row["answer"]),
    ),
    "mmlu-pro": (
        DataSet(("mmlu_pro",), ("question", "options", "answer_index"), "TIGER-Lab/MMLU-Pro"),
        lambda row: (row["question"], texts(row["options"]), row["answer_index"]),
    ),
    "medqa": (
        DataSet(
            ("medqa", "phrases_no_exclude_test"),
            ("question", "options", "answer_idx"),
            "GBaker/MedQA-USMLE-4-options",
        ),
        _medqa,
    ),
}
_GSM8K = DataSet(("gsm8k",), ("question", "answer"), "openai/gsm8k", "main")


def multiple_choice(
    source: Source, name: str, by: str = "letter", first: str = "question"
) -> list[Example]:
    require_choice("way to choose", by, ("letter", "text"))
    require_choice("part to put first", first, ("question", "options"))
    data_set, question_of = MULTIPLE_CHOICE[name]

    def convert(row: Any, where: str) -> Example:
        stem, options, correct = question_of(row)
        if correct not in range(len(options)):
            raise ValueError(f"its answer, {correct!r}, is not one of its {len(options)} options")
        lines = (f"{ascii_uppercase[i]}. {option}" for i, option in enumerate(options))
        parts = [f"Question: {text(stem).strip()}", "\n".join(["Options:", *lines])]
        context, question = parts[:: 1 if first == "question" else -1]
        choices = tuple(ascii_uppercase[: len(options)]) if by == "letter" else options
        return Example(
            context=f"{context}\n\n",
            question=f"{question}\n\nReply with the {by} of the right option.",
            prefix="Answer:",
            choices=choices,
            answers=(choices[correct],),
            metric="choice",
            origin=where,
        )

    return list(converted(source.sample(source.rows_of(data_set), name), convert))


def gsm8k(source: Source) -> list[Example]:
    def convert(row: Any, where: str) -> Example:
        _, separator, result = text(row["answer"]).rpartition("####")
        if not separator:
            raise ValueError("its answer has no #### before the result")
        return Example(
            context=f"{text(row['question'])}\n\n",
            question="Work it out step by step, and end with the result as a number.",
            answers=(result.strip(),),
            metric="number",
            max_new_tokens=512,
            origin=where,
        )

    return list(converted(source.sample(source.rows_of(_GSM8K), "gsm8k"), convert))


# NameIndex and MiddleMatch come from the study of full repetition (arXiv 2512.14982).
_GIVEN = (
    "Alice Bruno Carla David Elena Felix Grace Henry Irene Jonas Karen Louis Maria Nadia Oscar "
    "Paula Rosa Simon Tessa Victor Wendy Yusuf Amir Bianca Chen Dora Emil Fatima Hugo Ivan"
)
_FAMILY = (
    "Adams Baker Costa Dunn Evans Fischer Garcia Hill Ito Jensen Khan Lopez Meyer Novak Olsen "
    "Patel Quinn Rossi Silva Turner Vance Walsh Young Zhang Brooks Clarke Diaz Ford Gupta Hayes"
)
_NAMES = [f"{given} {family}" for given in _GIVEN.split() for family in _FAMILY.split()]


def _names_example(names: list[str], question: str, answer: str) -> Example:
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
    lists = (source.rng("name-index", n).sample(_NAMES, names) for n in source.numbers)
    question = f"Which name is number {index} in the list?"
    return [_names_example(listed, question, listed[index - 1]) for listed in lists]


def middle_match(source: Source, names: int = 40, distinct: int = 10) -> list[Example]:
    require_count("names", names, 3)
    _require_names("distinct", distinct, 3)

    def example(rng: random.Random) -> Example:
        for _ in range(100):
            listed = rng.choices(rng.sample(_NAMES, distinct), k=names)
            between = defaultdict(set)
            for before, name, after in zip(listed, listed[1:], listed[2:], strict=False):
                between[frozenset((before, after))].add((before, name, after))
            # A pair is unambiguous if it occurs one way only, with a third name between.
            unique = [triple for triple, *others in between.values() if not others]
            if unambiguous := [triple for triple in unique if len(set(triple)) == 3]:
                before, name, after = rng.choice(unambiguous)
                question = f"Which name stands directly between {before} and {after}?"
                return _names_example(listed, question, name)
        raise KvsiftError(f"Among {names} of {distinct} names, no pair has a single one between.")

    return [example(source.rng("middle-match", n)) for n in source.numbers]
