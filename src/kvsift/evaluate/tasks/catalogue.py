"""From the text that names tasks to their examples."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import listed
from kvsift.evaluate.tasks import continuation, exams, longbench, names, needles, own, ruler, shapes
from kvsift.evaluate.tasks.distinct import DistinctPrompts
from kvsift.evaluate.tasks.documents import Documents, questions_in
from kvsift.evaluate.tasks.source import Source
from kvsift.io import rows
from kvsift.io.documents import is_a_file_name
from kvsift.io.option_text import build
from kvsift.models.support import Context, ContextError

Tasks = dict[str, list[Example]]
Given = Path | Documents | None

_SPELLING = re.compile(r"(?P<name>[\w/-]+)(?P<brackets>\((?P<options>.*)\))?", re.DOTALL)
# Each task's function, and its name for the task where it serves several.
_TASKS: dict[str, tuple[Callable[..., list[Example]], dict[str, Any]]] = {
    "needle": (needles.needle, {}),
    **{f"ruler/{name}": (ruler.ruler, {"name": name}) for name in ruler.TASKS},
    **{f"shapes/{name}": (shapes.shape, {"name": name}) for name in shapes.SHAPES},
    **{f"longbench/{name}": (longbench.longbench, {"name": name}) for name in longbench.TASKS},
    **{name: (exams.multiple_choice, {"name": name}) for name in exams.MULTIPLE_CHOICE},
    "continuation": (continuation.continuation, {}),
    "gsm8k": (exams.gsm8k, {}),
    "name-index": (names.name_index, {}),
    "middle-match": (names.middle_match, {}),
}
_SUITES = ("ruler", "longbench", "shapes")


class PastContextError(KvsiftError):
    """A prompt does not fit the model's context. Each command adds the remedy that it has."""


def named(texts: Sequence[str], questions: Path | None = None) -> dict[str, Given]:
    """Each single task's name, with the user's table or documents if it is their own."""
    found: dict[str, Given] = {}
    documents = []
    for given in texts:
        for item in [given] if os.path.exists(given) else listed([given]):
            path = Path(item)
            is_own = os.path.exists(item) and not (item in _TASKS or item in _SUITES)
            if not is_own and (rows.suffix_of(path) in own.SUFFIXES or is_a_file_name(item)):
                raise KvsiftError(f"Cannot read {item}: there is no such file.")
            if not is_own:
                found |= dict.fromkeys(_members(item))
            elif questions or not own.is_a_table(path):
                documents.append(path)
            elif found.setdefault(path.name, path) != path:
                raise KvsiftError(f"Two files are called {path.name}. Rename one.")
    if documents:
        joined = Documents(tuple(documents), questions)
        found[joined.name] = joined
    elif questions:
        raise KvsiftError("--questions are about documents. Name one.")
    if not found:
        raise KvsiftError("Name a task, a file of your own, or a --preset.")
    return found


def _members(item: str) -> list[str]:
    spelling = _SPELLING.fullmatch(item)
    name = spelling["name"].lower() if spelling else item
    brackets = (spelling and spelling["brackets"]) or ""
    if name in _SUITES:
        return [task + brackets for task in _TASKS if task.startswith(f"{name}/")]
    suite = name.partition("/")[0]
    kin = [task for task in _TASKS if task.startswith(f"{suite}/") or task.endswith(f"/{name}")]
    if len(kin) == 1 and "/" not in name:
        raise KvsiftError(f"Unknown task {name!r}. Did you mean {kin[0]!r}?")
    require_choice("task", name, kin or [*_SUITES, *(task for task in _TASKS if "/" not in task)])
    return [name + brackets]


def load(
    tasks: Mapping[str, Given],
    source: Source,
    metric: str,
    max_new_tokens: int | None,
    write_questions: Callable[[Documents], list[str]] = lambda _: [],
    *,
    shorten_to_fit: bool = False,
    distinct: DistinctPrompts | None = None,
) -> Tasks:
    """Returns each task's examples, and raises for the first that the model has no room for.

    With `shorten_to_fit`, an answer is limited to the room that its prompt leaves. With
    `distinct`, a prompt that the user's files repeat is taken once.
    """

    def fitted(example: Example, where: str) -> Example:
        if max_new_tokens is not None:
            example = dataclasses.replace(example, max_new_tokens=max_new_tokens)
        return _fitted(source, example, where, shorten_to_fit)

    loaded = {}
    for task, given in tasks.items():
        if isinstance(given, Documents):
            fitted(given.examples(["?"])[0], task)  # This refuses before any question is written.
            asked = questions_in(given.questions) if given.questions else write_questions(given)
            examples, is_generated = given.examples(asked), given.questions is None
        else:
            examples = own.own_examples(given, metric) if given else _built(task, source)
            is_generated = given is None
        if distinct:
            examples = distinct.take(task, examples, source.samples)
            if is_generated:
                distinct.note_generated(len(examples), source.samples)
        if examples:
            loaded[task] = [
                fitted(example, example.origin or f"{task}, example {number}")
                for number, example in enumerate(examples[: source.samples], start=1)
            ]
    return loaded


def _built(task: str, source: Source) -> list[Example]:
    spelling = _SPELLING.fullmatch(task)
    assert spelling is not None
    function, fixed = _TASKS[spelling["name"]]
    return build(spelling["name"], function, spelling["options"], source=source, **fixed)


def _fitted(source: Source, example: Example, where: str, shorten: bool) -> Example:
    if (context := source.context) is None:
        return example
    past = f"past the model's context of {context:,}."
    try:
        Context(context, None, None).require_not_far_past([example.context], source.prompts)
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
