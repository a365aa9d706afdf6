"""Reads and writes a run's folder: `run.json`, one record for each example, and the timings."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.eviction.spelling import FIRST_GRAPHKV_READING, GRAPHKV_READING, with_graphkv_reading
from kvsift.io.disk import require_folder, write_atomically

FORMAT = 2
PAGE, RESULTS, EXAMPLES = "report.html", "results.csv", "examples.csv"
FOR_PRINT = "for-print"
OUT_OF_MEMORY = "out of memory"
UNREPEATED = "none"
"""What a report calls the setting `full`, in a run that has a repetition."""

Record = dict[str, Any]


def _write(path: Path, content: dict[str, Any]) -> None:
    require_folder(path.parent)
    write_atomically(path, json.dumps(content | {"format": FORMAT}, indent=1).encode())


def _read(path: Path, *fields: str) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] > FORMAT:
            raise KvsiftError(
                f"{path} is in format {content['format']}, and this kvsift reads up to {FORMAT}. "
                "Upgrade kvsift."
            )
        if not all(isinstance(content[field], dict) for field in fields):
            raise ValueError
    except FileNotFoundError:
        return None
    except OSError as error:
        raise KvsiftError(f"Cannot read {path}: {error.strerror}.") from error
    except (KeyError, RecursionError, TypeError, ValueError):
        advice = "" if path.name == "run.json" else " Delete it, and the run will make it again."
        raise KvsiftError(f"{path} is damaged, or not kvsift's.{advice}") from None
    return content


def label_of(name: str) -> str:
    """Returns the label in a run's records of the setting that a report calls `name`."""
    return "full" if name == UNREPEATED else name


def graphkv_reading(manifest: dict[str, Any]) -> str:
    """Returns the options that `graphkv` stands for in a run: those that it first ran with."""
    for setting in manifest["settings"].values():
        if with_graphkv_reading(setting["policy"], FIRST_GRAPHKV_READING) != setting["policy"]:
            return setting.get("graphkv", FIRST_GRAPHKV_READING)
    return GRAPHKV_READING


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.gates = path / "gates"

    def manifest(self) -> dict[str, Any] | None:
        return _read(self.path / "run.json", "model", "conditions", "tasks", "settings")

    def require_ours(self) -> None:
        """Raises if a new run would overwrite files that no run wrote."""
        names = (PAGE, RESULTS, EXAMPLES, FOR_PRINT, "timings.json", "records")
        taken = [name for name in names if (self.path / name).exists()]
        if taken and self.manifest() is None:
            raise KvsiftError(
                f"{self.path / taken[0]} is not from a run, and would be replaced. "
                "Choose another --output."
            )

    def save_manifest(self, manifest: dict[str, Any]) -> None:
        _write(self.path / "run.json", manifest)

    def record(self, task: str, number: int) -> Record | None:
        return _read(self._record_path(task, number), "outcomes")

    def save_record(self, task: str, number: int, record: Record) -> None:
        _write(self._record_path(task, number), record)

    def questions_about(self, text: str) -> Path:
        """Returns the path that stores the questions that the model wrote about `text`."""
        return self.path / f"questions-{hashlib.sha256(text.encode()).hexdigest()[:8]}.txt"

    def timings(self) -> dict[str, Any] | None:
        return _read(self.path / "timings.json", "settings")

    def save_timings(self, timings: dict[str, Any]) -> None:
        _write(self.path / "timings.json", timings)

    def _record_path(self, task: str, number: int) -> Path:
        slug = re.sub(r"[^a-z0-9]+", "-", task.lower()).strip("-")[:60]
        digest = hashlib.sha256(task.encode(errors="replace")).hexdigest()[:6]
        return self.path / "records" / f"{slug}-{digest}" / f"{number:05}.json"
