"""Finds the PartRep gates that need not be named: the user's, and those in the package."""

import re
from pathlib import Path

from kvsift.gate.file import Gate, load
from kvsift.identity.gate_search import Candidates, gates_in
from kvsift.identity.model import Identity
from kvsift.io.disk import data_folder

SHIPPED = Path(__file__).parent / "shipped"


def own_gates() -> Path:
    return data_folder() / "gates"


def slug(model_name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(model_name).name).strip(".-") or "model"


def candidates(model: Identity, adapter: str | None) -> Candidates[Gate]:
    return Candidates.of(model, adapter, gates_in(SHIPPED, load), gates_in(own_gates(), load))


def with_checksum(checksum: str) -> Gate | None:
    gates = [*gates_in(SHIPPED, load), *gates_in(own_gates(), load)]
    return next((gate for gate in gates if gate.checksum == checksum), None)
