from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Option

from kvsift.cli.groups import Without, expand_groups


@dataclass(kw_only=True)
class Inner:
    size: Annotated[int, Option(help="Shared.")] = 1
    colour: Annotated[str, Option()] = "red"


@dataclass(kw_only=True)
class Outer:
    inner: Inner
    name: Annotated[str, Option()] = "a"
    omitted: Annotated[int, Option()] = 2
    not_a_flag: int = 3


def test_a_group_becomes_flags_and_arrives_as_one_value():
    received = []

    def command(
        outer: Annotated[Outer, Without("omitted")], size: Annotated[int, Option(help="Mine.")] = 7
    ):
        received.append((outer, size))

    app = typer.Typer(add_completion=False)
    app.command()(expand_groups(command))
    flags = {flag.name: flag.help for flag in typer.main.get_command(app).params}
    assert flags == {"colour": None, "name": None, "size": "Mine."}
    app(["--colour=blue", "--name=b"], standalone_mode=False)
    assert received == [(Outer(inner=Inner(size=7, colour="blue"), name="b"), 7)]
