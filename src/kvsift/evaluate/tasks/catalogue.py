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
) -> Tasks:
    """Raises for the first example that the model has no room for."""
    loaded = {}
    for task, given in tasks.items():
        if isinstance(given, Documents):
            _require_room(source, given.examples(["?"])[0], task)  # Before any is written.
            asked = questions_in(given.questions) if given.questions else write_questions(given)
            examples = given.examples(asked[: source.samples])
        else:
            examples = own.own_examples(source, given, metric) if given else _built(task, source)
        if max_new_tokens is not None:
            examples = [dataclasses.replace(e, max_new_tokens=max_new_tokens) for e in examples]
        for number, example in enumerate(examples, start=1):
            _require_room(source, example, example.origin or f"{task}, example {number}")
        loaded[task] = examples
    return loaded


def _built(task: str, source: Source) -> list[Example]:
    spelling = _SPELLING.fullmatch(task)
    assert spelling is not None
    function, fixed = _TASKS[spelling["name"]]
    return build(spelling["name"], function, spelling["options"], source=source, **fixed)


def _require_room(source: Source, example: Example, where: str) -> None:
    try:
        Context(source.context, None, None).require_not_far_past([example.context], source.prompts)
    except ContextError as error:
        raise KvsiftError(f"{where}: {error}") from error
    tokens, answer = source.tokens(example), example.longest_answer(source.prompts)
    if source.context is not None and tokens + answer - 1 > source.context:
        raise KvsiftError(
            f"{where} has {tokens:,} tokens, and its answer up to {answer:,}: past the model's "
            f"context of {source.context:,}."
        )
