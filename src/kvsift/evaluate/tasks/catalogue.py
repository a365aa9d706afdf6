"""Resolves the task names and files on a command line, and loads their examples."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import listed
from kvsift.evaluate.tasks import exams, longbench, needles, ruler, shapes
from kvsift.evaluate.tasks.source import Source
from kvsift.evaluate.tasks.user_dataset import (
    SUFFIXES,
    Documents,
    is_a_table,
    questions_in,
    read_dataset,
)
from kvsift.io import rows
from kvsift.io.documents import is_a_file_name
from kvsift.io.option_text import build
from kvsift.models.support import Context, ContextError

Tasks = dict[str, list[Example]]
UserData = Path | Documents | None
"""The user's dataset or documents, or None for a built-in task."""

_TASK_SYNTAX = re.compile(r"(?P<name>[\w/-]+)(?P<brackets>\((?P<options>.*)\))?", re.DOTALL)
# Maps each task to the function that builds it, and that function's fixed arguments.
_TASKS: dict[str, tuple[Callable[..., list[Example]], dict[str, Any]]] = {
    "needle": (needles.needle, {}),
    **{f"ruler/{name}": (ruler.ruler, {"name": name}) for name in ruler.TASKS},
    **{f"shapes/{name}": (shapes.shape, {"name": name}) for name in shapes.SHAPES},
    **{f"longbench/{name}": (longbench.longbench, {"name": name}) for name in longbench.TASKS},
    **{name: (exams.multiple_choice, {"name": name}) for name in exams.MULTIPLE_CHOICE},
    "continuation": (shapes.continuation, {}),
    "gsm8k": (exams.gsm8k, {}),
    "name-index": (exams.name_index, {}),
    "middle-match": (exams.middle_match, {}),
}
_SUITES = ("ruler", "longbench", "shapes")


class PastContextError(KvsiftError):
    """A prompt does not fit the model's context. Each command adds its own advice."""


class DistinctPrompts:
    """Drops repeated prompts across files, and counts those that `--samples` left unused."""

    def __init__(self) -> None:
        self.unused: float = 0
        """How many more examples a larger `--samples` would add. It is infinite if unknown."""
        self._prompts: set[tuple[str, ...]] = set()

    def take(self, task: str, examples: Sequence[Example], samples: int | None) -> list[Example]:
        """Returns the first `samples` examples with new prompts, ignoring case and spacing."""
        # The cache lets rows that share a long document share one normalised copy of it.
        normalise = cache(lambda text: " ".join(text.casefold().split()))
        new = []
        for example in examples:
            history = (part for message in example.history for part in message)
            parts = *history, example.context, example.question, example.request_json
            prompt = tuple(map(normalise, parts))
            if prompt not in self._prompts:
                self._prompts.add(prompt)
                new.append(example)
        if repeats := len(examples) - len(new):
            left_out = f"Left out {repeats} of the {len(examples)} prompts of {task}"
            warnings.warn(f"{left_out}, as repeats of earlier ones.", stacklevel=2)
        self.unused += len(new) - len(new[:samples])
        return new[:samples]


def named(texts: Sequence[str], questions: Path | None = None) -> dict[str, UserData]:
    """Expands task names, suites and paths to single tasks, each with the user's data if any."""
    tasks: dict[str, UserData] = {}
    documents = []
    for text in texts:
        for item in [text] if os.path.exists(text) else listed([text]):
            path = Path(item)
            is_user_file = os.path.exists(item) and not (item in _TASKS or item in _SUITES)
            if not is_user_file and (rows.suffix_of(path) in SUFFIXES or is_a_file_name(item)):
                raise KvsiftError(f"Cannot read {item}: there is no such file.")
            if not is_user_file:
                tasks |= dict.fromkeys(_expand_suite(item))
            elif questions or not is_a_table(path):
                documents.append(path)
            elif tasks.setdefault(path.name, path) != path:
                raise KvsiftError(f"Two files are called {path.name}. Rename one.")
    if documents:
        joined = Documents(tuple(documents), questions)
        tasks[joined.name] = joined
    elif questions:
        raise KvsiftError("--questions are about documents. Name one.")
    if not tasks:
        raise KvsiftError("Name a task, a file of your own, or a --preset.")
    return tasks


def _expand_suite(item: str) -> list[str]:
    match = _TASK_SYNTAX.fullmatch(item)
    name = match["name"].lower() if match else item
    brackets = (match and match["brackets"]) or ""
    if name in _SUITES:
        return [task + brackets for task in _TASKS if task.startswith(f"{name}/")]
    suite = name.partition("/")[0]
    related = [task for task in _TASKS if task.startswith(f"{suite}/") or task.endswith(f"/{name}")]
    if len(related) == 1 and "/" not in name:
        raise KvsiftError(f"Unknown task {name!r}. Did you mean {related[0]!r}?")
    require_choice(
        "task", name, related or [*_SUITES, *(task for task in _TASKS if "/" not in task)]
    )
    return [name + brackets]


def load(
    tasks: Mapping[str, UserData],
    source: Source,
    metric: str,
    max_new_tokens: int | None,
    write_questions: Callable[[Documents], list[str]] = lambda _: [],
    *,
    shorten_to_fit: bool = False,
    distinct: DistinctPrompts | None = None,
) -> Tasks:
    """Returns each task's examples, and raises if one does not fit the model's context.

    With `shorten_to_fit`, an answer is limited to the room that its prompt leaves. With `distinct`,
    a prompt that the user's files repeat is taken once.
    """

    def fitted(example: Example, where: str) -> Example:
        if max_new_tokens is not None:
            example = dataclasses.replace(example, max_new_tokens=max_new_tokens)
        return _fit_to_context(source, example, where, shorten_to_fit)

    loaded = {}
    for task, data in tasks.items():
        if isinstance(data, Documents):
            fitted(data.examples(["?"])[0], task)  # Fail before the model writes any question.
            questions = questions_in(data.questions) if data.questions else write_questions(data)
            examples, is_generated = data.examples(questions), data.questions is None
        else:
            examples = read_dataset(data, metric) if data else _build_task(task, source)
            is_generated = data is None
        if distinct:
            examples = distinct.take(task, examples, source.samples)
            if is_generated and len(examples) == source.samples:
                distinct.unused = math.inf  # A generated task may have any number more.
        if examples:
            loaded[task] = [
                fitted(example, example.origin or f"{task}, example {number}")
                for number, example in enumerate(examples[: source.samples], start=1)
            ]
    return loaded


def _build_task(task: str, source: Source) -> list[Example]:
    match = _TASK_SYNTAX.fullmatch(task)
    assert match is not None
    function, fixed = _TASKS[match["name"]]
    return build(match["name"], function, match["options"], source=source, **fixed)


def _fit_to_context(source: Source, example: Example, where: str, shorten: bool) -> Example:
    if (context := source.context) is None:
        return example
    past = f"past the model's context of {context:,}."
    try:
        Context(context, None, None).require_plausible_length([example.context], source.prompts)
    except ContextError as error:
        raise PastContextError(
            f"{where}: The prompt has over {context:,} tokens, {past}"
        ) from error
    tokens, answer = source.tokens(example), example.longest_answer(source.prompts)
    excess = tokens + answer - 1 - context
    if excess <= 0:
        return example
    room = 0 if example.choices else example.max_new_tokens - excess
    if room < 1:
        raise PastContextError(f"{where} has {tokens:,} tokens, which with an answer is {past}")
    if not shorten:
        raise KvsiftError(
            f"{where} has {tokens:,} tokens, and its answer up to {answer:,}: {past} "
            f"Give --max-new-tokens {room} or less."
        )
    return dataclasses.replace(example, max_new_tokens=room)
