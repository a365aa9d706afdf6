"""Measurements on disk."""

import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
FORMAT = 1

Records = list[dict[str, Any]]


def load(path: Path) -> Records:
    return json.loads(path.read_text())["records"] if path.exists() else []


def save(path: Path, records: Records) -> None:
    lines = ",\n".join(map(json.dumps, records))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.write_text(f'{{"format": {FORMAT}, "records": [\n{lines}\n]}}\n')
    draft.replace(path)
