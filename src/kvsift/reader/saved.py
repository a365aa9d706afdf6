"""A document that has been read and cut, as one file."""

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.packed import PackedKV, Pool
from kvsift.cache.sequence import Row
from kvsift.errors import KvsiftError
from kvsift.eviction.mode import Mode
from kvsift.io.disk import require_folder
from kvsift.io.tensor_file import Kind
from kvsift.models.fingerprint import Fingerprint
from kvsift.repeat.selectors import Scores

DOCUMENT = Kind("saved document", "kvsift_document", format=1)


@dataclass(frozen=True, kw_only=True)
class Saved:
    text: str
    read_at: datetime
    """Some chat templates state the date."""
    row: Row
    policy: str | None
    """None for a scorer of the user's own, since a file may not name code to run."""
    budget: str
    mode: Mode
    selector: str | None
    """What gave `scores`."""
    scores: Scores | None
    fingerprint: Fingerprint
    loading: dict[str, str | None]
    """The model, and the command's options for loading it, as far as they are known."""
    path: Path

    def write(self) -> None:
        require_writable(self.path)
        row = self.row
        tensors = {
            "text": torch.frombuffer(bytearray(self.text.encode()), dtype=torch.uint8),
            "ids": torch.tensor(row.ids, dtype=torch.int32),
        }
        for index, lanes in enumerate(row.layers):
            parts = lanes.compact().pool._asdict() | {"counts": torch.tensor(lanes.counts)}
            tensors |= {f"{name}.{index}": part for name, part in parts.items()}
        tensors |= {f"replayed.{index}": scores for index, scores in enumerate(row.replayed)}
        scores = vars(self.scores) if self.scores else {}
        tensors |= {f"scores.{name}": part for name, part in scores.items() if part is not None}
        description = {
            "read_at": self.read_at.isoformat(),
            "layers": len(row.layers),
            "shift": row.shift,
            "policy": self.policy,
            "budget": self.budget,
            "mode": dataclasses.asdict(self.mode),
            "selector": self.selector,
            "fingerprint": dataclasses.asdict(self.fingerprint),
            "loading": self.loading,
        }
        DOCUMENT.write(self.path, description, tensors)

    @classmethod
    def read(cls, path: Path) -> "Saved":
        if not path.is_file():
            raise KvsiftError(f"Cannot read {path}: there is no such file.")
        with DOCUMENT.reading(path, path) as (description, tensors, _):
            scores = None
            if description["selector"] is not None:
                scores = Scores(tensors["scores.values"], tensors.get("scores.next_losses"))
            return cls(
                text=tensors["text"].numpy().tobytes().decode(),
                read_at=datetime.fromisoformat(description["read_at"]),
                row=_row(description, tensors),
                policy=description["policy"],
                budget=description["budget"],
                mode=Mode(**description["mode"]),
                selector=description["selector"],
                scores=scores,
                fingerprint=Fingerprint.from_json(description["fingerprint"]),
                loading=description["loading"],
                path=path,
            )

    def require_no(self, difference: str | None, model: str) -> None:
        if difference is not None:
            raise KvsiftError(
                f"The saved document {self.path} does not fit {model}: it was read by "
                f"{self.fingerprint.identity.name}, with {difference}. Compress the text again."
            )


def require_writable(path: Path) -> None:
    if path.exists():
        DOCUMENT.require_replaceable(path)
    require_folder(path.parent)


def _row(description: dict[str, Any], tensors: dict[str, Tensor]) -> Row:
    def lanes(index: int) -> PackedKV:
        pool = Pool(*(tensors[f"{name}.{index}"] for name in Pool._fields))
        counts = tuple(tensors[f"counts.{index}"].tolist())
        if min(counts) < 1 or any(len(part) != sum(counts) for part in pool):
            raise ValueError(f"layer {index} does not hold what it counts")
        return PackedKV(pool, tuple(accumulate(counts[:-1], initial=0)), counts)

    ids, layers = tensors["ids"].tolist(), range(description["layers"])
    replayed = tuple(tensors[f"replayed.{n}"] for n in layers if "replayed.0" in tensors)
    return Row(ids, len(ids), list(map(lanes, layers)), description["shift"], replayed)
