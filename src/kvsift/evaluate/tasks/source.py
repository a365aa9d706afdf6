"""Gives tasks their settings, and reads public datasets from a folder or the Hub."""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from kvsift.errors import KvsiftError, first_line
from kvsift.evaluate.example import Example
from kvsift.io import rows
from kvsift.text.prompts import Prompts

T = TypeVar("T")

_GENERATED_SAMPLES = 100
_SUFFIXES = (*rows.JSON_LINES, ".parquet")


@dataclass(frozen=True)
class DataSet:
    names: tuple[str, ...]
    """The names that its file or folder may have."""
    fields: tuple[str, ...]
    repository: str
    subset: str | None = None
    split: str = "test"


@dataclass(frozen=True, kw_only=True)
class Source:
    """Holds what every task is built from."""

    prompts: Prompts
    context: int | None
    """The model's context length."""
    data: Path | None = None
    samples: int | None = None
    seed: int = 0
    cache: dict[object, Any] = field(default_factory=dict)
    """Loaded data that several tasks share."""

    @property
    def numbers(self) -> range:
        """The numbers of the examples that a generated task makes."""
        return range(self.samples or _GENERATED_SAMPLES)

    def rng(self, *key: object) -> random.Random:
        """Returns a generator seeded by `key`, so that adding samples changes no earlier one."""
        return random.Random(repr((self.seed, *key)))

    def sample(self, items: Sequence[T], name: str) -> list[T]:
        return self.rng(name).sample(items, len(items))[: self.samples]

    def tokens(self, example: Example) -> int:
        turn = example.turn(self.prompts)
        return len(turn.encode(turn.text))

    def files(self, matches: Callable[[Path], bool]) -> list[Path]:
        """Returns the files at any depth of the data folder that `matches` accepts."""
        return [p for p in sorted(self.data.rglob("*")) if matches(p)] if self.data else []

    def rows_of(self, data_set: DataSet) -> list[tuple[str, Any]]:
        if self.data is None:
            failure = f"Cannot read {data_set.repository} from the Hub (--data DIR reads a folder)"
            return list(rows.on_hub(data_set.repository, data_set.subset, data_set.split, failure))
        for path in self.files(lambda path: _could_hold(path, data_set)):
            table = rows.in_parquet(path) if path.suffix == ".parquet" else rows.in_json_lines(path)
            first = next(table, None)
            # Check the fields as well as the name, since LongBench has a hotpotqa too.
            if first and isinstance(first[1], dict) and set(data_set.fields) <= first[1].keys():
                return list(chain([first], table))
        raise KvsiftError(
            f"{self.data} holds no {data_set.names[0]}.jsonl, .jsonl.gz or .parquet with the "
            f"fields {', '.join(data_set.fields)}."
        )


def _could_hold(path: Path, data_set: DataSet) -> bool:
    def normalise(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    stem, names = path.name.split(".")[0], set(map(normalise, data_set.names))
    has_hub_layout = stem.split("-")[0] == data_set.split and (
        normalise(path.parent.name)
        in ([normalise(data_set.subset)] if data_set.subset else {"data", *names})
        and not names.isdisjoint(normalise(folder.name) for folder in path.parents[:2])
    )
    return rows.suffix_of(path) in _SUFFIXES and (normalise(stem) in names or has_hub_layout)


def converted(records: Sequence[tuple[str, Any]], convert: Callable[[Any, str], T]) -> Iterator[T]:
    """Yields `convert(row, where)` for each row, and reports a malformed row by its location."""
    for where, row in records:
        try:
            yield convert(row, where)
        except KeyError as error:
            raise KvsiftError(f"{where} has no {error}.") from error
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise KvsiftError(f"{where} is malformed: {first_line(error)}.") from error


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it holds {type(value).__name__} where text should be")
    return value.encode(errors="replace").decode()  # JSON can hold a lone surrogate.


def texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list) or not values:
        raise TypeError(f"it holds {str(values)[:40]!r} where a list of texts should be")
    return tuple(map(text, values))
