"""Reads and writes safetensors files with a versioned description and a checksum."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from kvsift.errors import KvsiftError, first_line
from kvsift.io.disk import drafted


class Content(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]
    checksum: str


@dataclass(frozen=True)
class Kind:
    """One kind of kvsift file, such as a gate or a saved document."""

    noun: str
    key: str
    """The header's entry for the description."""
    format: int

    def write(self, path: Path, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        text = json.dumps({"format": self.format} | description)
        header = {self.key: text, "sha256": _checksum(text, tensors)}
        with drafted(path) as draft:
            try:  # Building the file in memory would take twice an uncut cache's size.
                safetensors.torch.save_file(tensors, draft, header)
            except safetensors.SafetensorError as error:
                raise KvsiftError(f"Cannot write {path}: {first_line(error)}.") from error

    def holds(self, path: Path) -> bool:
        return self.key in header_of(path)

    def require_replaceable(self, path: Path) -> None:
        """Refuses to overwrite a file of another kind, such as a model's weights."""
        if not self.holds(path):
            raise KvsiftError(
                f"{path} exists and is not a {self.noun}. Remove it, or choose another --output."
            )

    @contextmanager
    def reading(self, path: Path, source: object) -> Iterator[Content]:
        """Yields the file's content. Any error in the block is reported as damage to `source`."""
        try:
            yield self._read(path, source)
        except KvsiftError:
            raise
        except Exception as error:  # safetensors, JSON and torch each raise their own.
            raise KvsiftError(
                f"The {self.noun} {source} is damaged, or not a {self.noun}: {first_line(error)}."
            ) from error

    def _read(self, path: Path, source: object) -> Content:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if self.key not in header:
                raise KvsiftError(f"{source} is a safetensors file, but not a kvsift {self.noun}.")
            description = json.loads(header[self.key])
            if description["format"] > self.format:
                raise KvsiftError(
                    f"The {self.noun} {source} is in format {description['format']}, and this "
                    f"kvsift reads up to {self.format}. Upgrade kvsift."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header["sha256"] != _checksum(header[self.key], tensors):
            raise ValueError("its checksum does not match")
        return Content(description, tensors, header["sha256"])


def header_of(path: Path) -> dict[str, str]:
    """Returns a safetensors file's metadata, or nothing if the file is absent or unreadable."""
    if not path.is_file():  # Opening a pipe would wait for a writer.
        return {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def _checksum(description: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
