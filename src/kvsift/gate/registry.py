"""The gates that are found without being named: the user's own, then those in the package."""

import re
import warnings
from pathlib import Path

from kvsift.errors import KvsiftError
from kvsift.gate.file import Gate, load
from kvsift.io.disk import data_folder
from kvsift.models.identity import Identity

SHIPPED = Path(__file__).parent / "shipped"


def own_gates() -> Path:
    return data_folder() / "gates"


def slug(model_name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model_name).name).strip(".-") or "model"


def find(model: Identity) -> Gate | None:
    """The newest that fits."""
    own = sorted(own_gates().glob("*.safetensors"), key=lambda path: -path.lstat().st_mtime)
    for path in [*own, *sorted(SHIPPED.glob("*.safetensors"))]:
        try:
            gate = load(path)
        except KvsiftError as error:
            warnings.warn(f"{error} It is skipped.", stacklevel=2)
            continue
        if gate.model.difference(model) is None:
            return gate
    return None
