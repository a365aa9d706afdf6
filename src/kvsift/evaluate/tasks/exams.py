"""Tasks with short prompts: multiple-choice exams, and GSM8K's word problems."""

import random
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any

from kvsift.errors import require_choice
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
