"""Writes a prefilled and cut document to one file, and reads it back."""

import dataclasses
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.layer import PackedKV
from kvsift.cache.slots import KVSlots
from kvsift.cache.snapshot import Snapshot
from kvsift.errors import KvsiftError
from kvsift.eviction.options import Mode
from kvsift.eviction.scorers.auto import FIRST_AUTO, Auto
from kvsift.identity.fingerprint import Fingerprint
from kvsift.io.disk import require_folder
from kvsift.io.tensor_file import Kind
from kvsift.repeat.selectors import Scores
from kvsift.text.prompts import Prompts

DOCUMENT = Kind("saved document", "kvsift_document", format=3)


@dataclass(frozen=True, kw_only=True)
class Saved:
    text: str
    read_at: datetime
    """When it was prefilled. Some chat templates state the date."""
    template_args: dict[str, Any]
    snapshot: Snapshot
    policy: str | None
    """The policy's name, or None for a user's scorer, since a file may not name code to run."""
    budget: str
    mode: Mode
    selector: str | None
    """The name of the selector that gave `scores`."""
    scores: Scores | None
    fingerprint: Fingerprint
    loading: dict[str, str | None]
    """The model, and the command's options for loading it, as far as they are known."""
    sources: list[str] | None
    """The files that the command read. It is None from the library, or format 1 or 2."""
    path: Path

    def write(self) -> None:
        require_writable(self.path)
        snapshot = self.snapshot
        tensors = {
            "text": torch.frombuffer(bytearray(self.text.encode()), dtype=torch.uint8),
            "ids": torch.tensor(snapshot.ids, dtype=torch.int32),
        }
        for index, layer in enumerate(snapshot.layers):
            tensors |= {f"{name}.{index}": part for name, part in _layer_tensors(layer).items()}
        tensors |= {f"replayed.{index}": scores for index, scores in enumerate(snapshot.replayed)}
        tensors |= {f"state.{name}": part for name, part in snapshot.state.items()}
        if self.scores is not None:
            scores = {"values": self.scores.values, "next_losses": self.scores.next_losses}
            tensors |= {f"scores.{name}": part for name, part in scores.items() if part is not None}
        description = {
            "read_at": self.read_at.isoformat(),
            "template_args": self.template_args,
            "layers": len(snapshot.layers),
            "shift": snapshot.shift,
            "policy": self.policy,
            "auto": Auto.stands_for,
            "budget": self.budget,
            "mode": dataclasses.asdict(self.mode),
            "selector": self.selector,
            "fingerprint": dataclasses.asdict(self.fingerprint),
            "loading": self.loading,
            "sources": self.sources,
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
                template_args=description.get("template_args", {}),
                snapshot=_snapshot(description, tensors),
                policy=_policy(description),
                budget=description["budget"],
                mode=Mode(**description["mode"]),
                selector=description["selector"],
                scores=scores,
                fingerprint=Fingerprint.from_json(description["fingerprint"]),
                loading=description["loading"],
                sources=description.get("sources"),
                path=path,
            )

    def prompts(self, requested: Prompts) -> Prompts:
        """Returns `requested`, with the saved template arguments for any that it does not set."""
        return requested.with_arguments(self.template_args | requested.arguments)

    def require_no(self, difference: str | None, model: str) -> None:
        if difference is not None:
            raise KvsiftError(
                f"The saved document {self.path} does not fit {model}: it was read by "
                f"{self.fingerprint.identity.name}, with {difference}. Compress the text again."
            )


def _policy(description: dict[str, Any]) -> str | None:
    """Returns the saved policy. `auto` is spelled out if it stood for another policy then."""
    policy, saved_auto = description["policy"], description.get("auto", FIRST_AUTO)
    return saved_auto if policy == "auto" and saved_auto != Auto.stands_for else policy


def require_writable(path: Path) -> None:
    if path.exists():
        DOCUMENT.require_replaceable(path)
    require_folder(path.parent)


def _layer_tensors(layer: PackedKV) -> dict[str, Tensor]:
    keys, values, positions, scales = layer.compact().slots
    if scales is not None:  # In the file, a quantised vector ends in its exponent.
        scales = scales.view(keys.dtype)
        keys, values = torch.cat([keys, scales[:, :1]], 1), torch.cat([values, scales[:, 1:]], 1)
    counts = torch.tensor(layer.counts)
    return {"keys": keys, "values": values, "positions": positions, "counts": counts}


def _layer(tensors: dict[str, Tensor], index: int) -> PackedKV:
    keys, values, positions = (tensors[f"{n}.{index}"] for n in ("keys", "values", "positions"))
    counts = tuple(tensors[f"counts.{index}"].tolist())
    if min(counts) < 1 or any(len(part) != sum(counts) for part in (keys, values, positions)):
        raise ValueError(f"layer {index} does not hold what it counts")
    slots = KVSlots(keys, values, positions)
    if slots.format.bits:
        scales = torch.stack([keys[:, -1], values[:, -1]], dim=1).view(torch.int8)
        slots = KVSlots(keys[:, :-1].contiguous(), values[:, :-1].contiguous(), positions, scales)
    return PackedKV.end_to_end(slots, counts)


def _snapshot(description: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    ids, indices = tensors["ids"].tolist(), range(description["layers"])
    replayed = tuple(tensors[f"replayed.{n}"] for n in indices if "replayed.0" in tensors)
    layers = [_layer(tensors, index) for index in indices]
    state = {n.removeprefix("state."): tensors[n] for n in tensors if n.startswith("state.")}
    return Snapshot(ids, len(ids), layers, description["shift"], replayed, state=state)
