"""Lets a command take a group of flags as one parameter.

A group is a dataclass. Each field that is `Annotated` for typer becomes a flag of every command
that takes the group, and a field that is itself a group is expanded in turn. To give a flag another
default or help text, a command declares a parameter of the same name, whose value the group
receives too.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args, get_origin


class Without:
    """Leaves flags out of one command, as in `Annotated[Loading, Without("adapter")]`."""

    def __init__(self, *names: str) -> None:
        self.names = names


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps `command` in a function with one parameter for each flag, which typer can read."""
    parameters = inspect.signature(command).parameters

    def flags_of(parameter: inspect.Parameter) -> Iterator[inspect.Parameter]:
        group, members = _group_of(parameter)
        if group is None:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)
        for member in members:
            if _group_of(member)[0] or member.name not in parameters:
                yield from flags_of(member)

    def value_of(parameter: inspect.Parameter, values: dict[str, Any]) -> Any:
        group, members = _group_of(parameter)
        if group is None:
            return values[parameter.name]
        return group(**{member.name: value_of(member, values) for member in members})

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        command(**{name: value_of(parameter, values) for name, parameter in parameters.items()})

    flags = [flag for parameter in parameters.values() for flag in flags_of(parameter)]
    expanded.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    expanded.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return expanded


def _group_of(parameter: inspect.Parameter) -> tuple[Any, list[inspect.Parameter]]:
    """Returns the group that a parameter takes, or None, and the fields that flags will fill."""
    group, *notes = get_args(parameter.annotation) or [parameter.annotation]
    if not (isinstance(group, type) and is_dataclass(group)):
        return None, []
    omitted = [name for note in notes for name in note.names]
    return group, [
        field
        for field in inspect.signature(group).parameters.values()
        if field.name not in omitted
        if get_origin(field.annotation) is Annotated or is_dataclass(field.annotation)
    ]
