"""Writes a prefilled and cut document to one file, and reads it back."""

import dataclasses
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.layer import PackedKV
from kvsift.cache.slots import KVSlots
from kvsift.cache.snapshot import Snapshot
from kvsift.errors import KvsiftError
from kvsift.eviction.names import policy_text
from kvsift.eviction.options import Mode
from kvsift.eviction.scorers.auto import FIRST_AUTO, Auto
from kvsift.eviction.spelling import FIRST_GRAPHKV_READING, with_auto_as, with_graphkv_reading
from kvsift.identity.fingerprint import Fingerprint
from kvsift.io.disk import require_folder
from kvsift.io.tensor_file import Kind
from kvsift.reader.answering import PrefilledText
from kvsift.repeat.selectors import Scores
from kvsift.text.prompts import Prompts

DOCUMENT = Kind("saved document", "kvsift_document", format=3)
NO_SAVING = ", nor save or load their cache"


def write_document(
    document: PrefilledText,
    path: Path,
    loading: dict[str, str | None],
    sources: list[str] | None = None,
) -> None:
    pipeline, engine, prompts = document.pipeline, document.pipeline.engine, document.prompts
    engine.capabilities.require_cuts(NO_SAVING)
    document.require_same_model("document")
    if document.sequence is None:
        raise KvsiftError(
            "This document's cache is in the store and not in memory, so it cannot be saved. "
            "A lasting store keeps it."
        )
    require_writable(path)
    snapshot, selector = engine.export(document.sequence), pipeline.repeater.selector
    tensors = {
        "text": torch.frombuffer(bytearray(document.text.encode()), dtype=torch.uint8),
        "ids": torch.tensor(snapshot.ids, dtype=torch.int32),
    }
    for index, layer in enumerate(snapshot.layers):
        tensors |= {f"{name}.{index}": part for name, part in _layer_tensors(layer).items()}
    tensors |= {f"replayed.{index}": scores for index, scores in enumerate(snapshot.replayed)}
    tensors |= {f"state.{name}": part for name, part in snapshot.state.items()}
    if document.scores is not None:
        scores = {"values": document.scores.values, "next_losses": document.scores.next_losses}
        tensors |= {f"scores.{name}": part for name, part in scores.items() if part is not None}
    assert prompts.now is not None
    description = {
        "read_at": prompts.now.isoformat(),
        "template_args": prompts.arguments,
        "layers": len(snapshot.layers),
        "shift": snapshot.shift,
        "policy": policy_text(engine.policy.scorer),
        "auto": Auto.stands_for,
        "budget": str(engine.policy.budget),
        "mode": dataclasses.asdict(engine.policy.mode),
        "selector": selector.label if selector else None,
        "fingerprint": dataclasses.asdict(pipeline.model.fingerprint()),
        "loading": loading,
        "sources": sources,
    }
    DOCUMENT.write(path, description, tensors)


class Saved:
    """The contents of a file that `write_document` wrote."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise KvsiftError(f"Cannot read {path}: there is no such file.")
        self.path = path
        with DOCUMENT.reading(path, path) as (description, tensors, self.checksum):
            self.text = tensors["text"].numpy().tobytes().decode()
            self.read_at = datetime.fromisoformat(description["read_at"])
            """When it was prefilled. Some chat templates state the date."""
            self.template_args: dict[str, Any] = description.get("template_args", {})
            self.snapshot = _snapshot(description, tensors)
            self.policy = _policy(description)
            """The policy's name, or None for a user's scorer: a file may not name code to run."""
            self.budget: str = description["budget"]
            self.mode = Mode(**description["mode"])
            self.selector: str | None = description["selector"]
            """The label of the selector that gave `scores`: its name, or its gate's checksum."""
            self.scores = None
            if self.selector is not None:
                self.scores = Scores(tensors["scores.values"], tensors.get("scores.next_losses"))
            self.fingerprint = Fingerprint.from_json(description["fingerprint"])
            self.loading: dict[str, str | None] = description["loading"]
            """The model, and the command's options for loading it, as far as they are known."""
            self.sources: list[str] | None = description.get("sources")
            """The source files' names. None if the library saved it, or in format 1 or 2."""

    @property
    def is_full(self) -> bool:
        """Whether it holds the full cache, with nothing evicted or quantised."""
        return self.policy == "full" and not self.mode.cache_bits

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
    """Returns the saved policy. What a name stood for then is spelled out, if that has changed."""
    policy, saved_auto = description["policy"], description.get("auto", FIRST_AUTO)
    if policy is None:
        return None
    # Only a file from before `combine` existed has a `graphkv` that names no reading.
    policy = with_graphkv_reading(policy, FIRST_GRAPHKV_READING)
    return policy if saved_auto == Auto.stands_for else with_auto_as(policy, saved_auto)


def require_writable(path: Path) -> None:
    if path.exists():
        DOCUMENT.require_replaceable(path)
    require_folder(path.parent)


def _layer_tensors(layer: PackedKV) -> dict[str, Tensor]:
    keys, values, positions, scales = layer.compact().slots
    if scales is not None:  # The file stores each quantised vector's scale as a last element.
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
