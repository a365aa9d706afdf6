"""Shortens the names of settings and tasks for legends and printed tables."""

import re
from collections.abc import Iterable
from typing import NamedTuple

SWEPT = "\u2026"
"""Stands in a name for the value of the option that a plot's axis shows."""

_BUDGET = re.compile(r"^((?:(?! repeat:|repeat:).)*?)@([^ ]+)")
_TASK = re.compile(r"(?s)(?:(?:longbench|ruler|shapes)/)?(?P<name>.*?)(?:\((?P<options>.*=.*)\))?")
_WITH_OPTIONS = re.compile(r"""(\w+)\(([^()"']*)\)""")


class Shortened(NamedTuple):
    names: dict[str, str]
    shared: list[str]
    """What was left out of the names, for a caption."""


def short_settings(labels: Iterable[str]) -> Shortened:
    """Leaves out a budget that all settings share, and options that all uses of a method share."""
    names, shared = {label: label for label in labels}, []
    budgets = {match[2] for label in names if (match := _BUDGET.match(label))}
    if len(budgets) == 1:
        shared.append(f"budget {budgets.pop()}")
        names = {label: _BUDGET.sub(r"\1", label) for label in names}
    elif not budgets and "full" not in names:
        names = {label: label.removeprefix("repeat:") for label in names}
    dropped = {
        method: _shared_options(method, list(names.values()))
        for name in names.values()
        for method, _ in _WITH_OPTIONS.findall(name)
    }

    def without_them(match: re.Match[str]) -> str:
        options = match[2].split(",")
        left = [o for o in options if o not in dropped[match[1]] and not o.endswith(SWEPT)]
        return f"{match[1]}({','.join(left)})" if left else match[1]

    shared += [f"{method}({','.join(options)})" for method, options in dropped.items() if options]
    short = {label: _WITH_OPTIONS.sub(without_them, name) for label, name in names.items()}
    return _if_distinct(short, shared)


def _shared_options(method: str, names: list[str]) -> list[str]:
    use = re.compile(rf"""\b{method}\b(?:\(([^()"']*)\))?""")
    first, *others = [options.split(",") for name in names for options in use.findall(name)]
    shared = [option for option in first if others and all(option in other for other in others)]
    return [option for option in shared if option and not option.endswith(SWEPT)]


def short_tasks(tasks: Iterable[str]) -> Shortened:
    """Leaves out each task's suite and options, unless two tasks would then have one name."""
    parts = {task: match for task in tasks if (match := _TASK.fullmatch(task))}
    options = {match["options"] for match in parts.values()}
    each = [f"{m['name']}({m['options']})" for m in parts.values() if m["options"]]
    left_out = list(filter(None, options)) if len(options) == 1 else each
    return _if_distinct({task: match["name"] for task, match in parts.items()}, left_out)


def _if_distinct(names: dict[str, str], shared: list[str]) -> Shortened:
    is_distinct = len(set(names.values())) == len(names)
    return Shortened(names, shared) if is_distinct else Shortened({n: n for n in names}, [])
