"""The gates that are found without being named: the user's own, then those in the package."""

import re
from pathlib import Path

from kvsift.gate.file import Gate, load
from kvsift.io.disk import data_folder
from kvsift.models.gate_search import first_that_fits, newest_first
from kvsift.models.identity import Identity

SHIPPED = Path(__file__).parent / "shipped"


def own_gates() -> Path:
    return data_folder() / "gates"


def slug(model_name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model_name).name).strip(".-") or "model"


def find(model: Identity) -> Gate | None:
    """The newest that fits."""
    paths = [*newest_first(own_gates()), *sorted(SHIPPED.glob("*.safetensors"))]
    return first_that_fits(paths, load, model)
