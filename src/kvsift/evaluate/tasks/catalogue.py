"""From the text that names tasks to their examples."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import listed
from kvsift.evaluate.tasks import continuation, exams, longbench, names, needles, own, ruler, shapes
from kvsift.evaluate.tasks.source import Source
from kvsift.io import rows
from kvsift.io.option_text import build

Tasks = dict[str, list[Example]]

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


def named(texts: Sequence[str]) -> dict[str, Path | None]:
    """Each single task's name, with its file if it is the user's own."""
    found: dict[str, Path | None] = {}
    for given in texts:
        for item in [given] if Path(given).is_file() else listed([given]):
            path = Path(item)
            if rows.suffix_of(path) in own.SUFFIXES or (path.suffix and path.is_file()):
                if not path.is_file():
                    raise KvsiftError(f"Cannot read {item}: there is no such file.")
                if found.setdefault(path.name, path) != path:
                    raise KvsiftError(f"Two files are called {path.name}. Rename one.")
            else:
                found |= dict.fromkeys(_members(item))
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
    tasks: dict[str, Path | None], source: Source, metric: str, max_new_tokens: int | None
) -> Tasks:
    """Raises for the first example that the model has no room for."""
    loaded = {}
    for task, path in tasks.items():
        examples = own.own_examples(source, path, metric) if path else _built(task, source)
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
    tokens, answer = source.tokens(example), example.longest_answer(source.prompts)
    if source.context is not None and tokens + answer - 1 > source.context:
        raise KvsiftError(
            f"{where} has {tokens:,} tokens, and its answer up to {answer:,}: past the model's "
            f"context of {source.context:,}."
        )
