"""Finding the gate that was trained for a model, among files of one kind."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol, TypeVar

from kvsift.errors import KvsiftError
from kvsift.models.identity import Identity


class _Trained(Protocol):
    @property
    def model(self) -> Identity: ...


_Gate = TypeVar("_Gate", bound=_Trained)


def newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"), key=lambda path: -path.lstat().st_mtime)


def first_that_fits(
    paths: Iterable[Path], load: Callable[[Path], _Gate], model: Identity
) -> _Gate | None:
    for path in paths:
        try:
            gate = load(path)
        except KvsiftError as error:
            warnings.warn(f"{error} It is skipped.", stacklevel=3)
            continue
        if gate.model.difference(model) is None:
            return gate
    return None
