"""What a task is given, and the public data sets, from a folder or the Hub."""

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

GENERATED_SAMPLES = 100
_SUFFIXES = (*rows.JSON_LINES, ".parquet")


@dataclass(frozen=True)
class DataSet:
    names: tuple[str, ...]
    """What its file or folder may be called."""
    fields: tuple[str, ...]
    repository: str
    subset: str | None = None
    split: str = "test"


@dataclass(frozen=True, kw_only=True)
class Source:
    prompts: Prompts
    context: int | None
    """The model's."""
    data: Path | None = None
    samples: int | None = None
    seed: int = 0
    kept: dict[object, Any] = field(default_factory=dict)
    """What several tasks read."""

    def draws(self, *key: object) -> random.Random:
        """Each example has its own, so that more samples leave the first ones as they were."""
        return random.Random(repr((self.seed, *key)))

    def sample(self, everything: Sequence[T], name: str) -> list[T]:
        return self.draws(name).sample(everything, len(everything))[: self.samples]

    def tokens(self, example: Example) -> int:
        turn = example.turn(self.prompts)
        return len(turn.encode(turn.text))

    def files(self, wanted: Callable[[Path], bool]) -> list[Path]:
        """In the data folder, at any depth."""
        return [p for p in sorted(self.data.rglob("*")) if wanted(p)] if self.data else []

    def rows_of(self, data_set: DataSet) -> list[tuple[str, Any]]:
        if self.data is None:
            failure = f"Cannot read {data_set.repository} from the Hub (--data DIR reads a folder)"
            return list(rows.on_hub(data_set.repository, data_set.subset, data_set.split, failure))
        for path in self.files(lambda path: _could_hold(path, data_set)):
            found = rows.in_parquet(path) if path.suffix == ".parquet" else rows.in_json_lines(path)
            first = next(found, None)
            # Names are not enough: LongBench has a hotpotqa too.
            if first and isinstance(first[1], dict) and set(data_set.fields) <= first[1].keys():
                return list(chain([first], found))
        raise KvsiftError(
            f"{self.data} holds no {data_set.names[0]}.jsonl, .jsonl.gz or .parquet with the "
            f"fields {', '.join(data_set.fields)}."
        )


def _could_hold(path: Path, data_set: DataSet) -> bool:
    def plain(name: str) -> str:
        return re.sub(r"[^a-z0-9]", "", name.lower())

    stem, names = path.name.split(".")[0], set(map(plain, data_set.names))
    as_on_the_hub = stem.split("-")[0] == data_set.split and (
        plain(path.parent.name)
        in ([plain(data_set.subset)] if data_set.subset else {"data", *names})
        and not names.isdisjoint(plain(folder.name) for folder in path.parents[:2])
    )
    return rows.suffix_of(path) in _SUFFIXES and (plain(stem) in names or as_on_the_hub)


def converted(found: Sequence[tuple[str, Any]], convert: Callable[[Any, str], T]) -> Iterator[T]:
    """`convert(row, where)` may take a row's shape for granted."""
    for where, row in found:
        try:
            yield convert(row, where)
        except KeyError as error:
            raise KvsiftError(f"{where} has no {error}.") from error
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise KvsiftError(f"{where} is malformed: {first_line(error)}.") from error


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"it holds {type(value).__name__} where text should be")
    return value.encode(errors="replace").decode()  # JSON can hold half a character.


def texts(values: object) -> tuple[str, ...]:
    if not isinstance(values, list) or not values:
        raise TypeError(f"it holds {str(values)[:40]!r} where a list of texts should be")
    return tuple(map(text, values))
