"""Chooses the best of a model's gates, from the comparisons that were recorded in training.

Recall on different texts is not comparable. Training therefore scores a new gate and the existing
ones (its rivals) on the same held-out tokens, and stores the result in the new gate's description.
"""

import hashlib
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.identity.model import Identity
from kvsift.identity.weights import Weights

_logger = logging.getLogger("kvsift.gates")
_Z_95 = 1.96


@dataclass(frozen=True)
class TrainedGate:
    source: str
    """The path or Hub name, for messages."""
    description: dict[str, Any]
    model: Identity
    checksum: str


_Gate = TypeVar("_Gate", bound=TrainedGate)


def adapter_digest(model: Any) -> str | None:
    """Returns a digest of the model's active adapters, or None if it has none."""
    digests = Weights(model).adapter_digests()
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16] if digests else None


def gates_in(folder: Path, load: Callable[[Path], _Gate]) -> list[_Gate]:
    """Returns a folder's gates, oldest first, and warns of any file that is not one."""
    gates = []
    for path in sorted(folder.glob("*.safetensors"), key=lambda path: path.lstat().st_mtime):
        try:
            gates.append(load(path))
        except KvsiftError as error:
            warnings.warn(f"{error} It is skipped.", stacklevel=3)
    return gates


class Candidates(Generic[_Gate]):
    """The gates that fit one model."""

    def __init__(
        self, model: Identity, adapter: str | None, shipped: list[_Gate], stored: list[_Gate]
    ) -> None:
        self.shipped = [gate for gate in shipped if gate.model.difference(model) is None]
        stored = [gate for gate in stored if gate.model.difference(model) is None]
        # A gate that was measured under another adapter is a last resort, as it may not carry over.
        suitable = [gate for gate in stored if _comparison(gate).get("adapter") in (None, adapter)]
        suitable.sort(key=lambda gate: _comparison(gate).get("adapter") is not None)
        self.stored = suitable if suitable or self.shipped else stored
        """The user's gates. Of two that were never compared, the later one is preferred."""

    def rivals(self, replaced: Path) -> list[_Gate]:
        """Returns the gates that a new one must beat, except the one at the path `replaced`."""
        gates = [*self.shipped, *self.stored]
        return [gate for gate in gates if Path(gate.source).resolve() != replaced.resolve()]

    def best(self) -> _Gate | None:
        """Returns the gate to use. A user's gate displaces a shipped one only if it beat it."""
        proven = [gate for gate in self.stored if all(_beat(gate, rival) for rival in self.shipped)]
        best = None
        for gate in proven or self.shipped:
            if best is None or _displaces(gate, best):
                best = gate
        return best

    def choose(self) -> _Gate | None:
        """Returns the best gate, and logs the choice."""
        if (best := self.best()) is not None:
            sources = [gate.source for gate in [*self.shipped, *self.stored]]
            announce(best, passed_over=sources[sources.index(best.source) + 1 :])
        return best


def announce(gate: TrainedGate, passed_over: Sequence[str] = ()) -> None:
    """Logs which gate is in use. The commands print this, and the library stays quiet."""
    others = f" Passed over, as not shown to be better: {', '.join(passed_over)}."
    _logger.info(f"Using the gate {gate.source}.{others if passed_over else ''}")


def compared(found: Tensor, rival: TrainedGate, found_by_rival: Tensor) -> dict[str, Any]:
    """Returns the record of a comparison between a new gate and a rival.

    Both tensors are [positives], bool, and say which of the same true top tokens each gate found.
    The new gate wins only if McNemar's test is significant at 95%.
    """
    gained, lost = int((found & ~found_by_rival).sum()), int((~found & found_by_rival).sum())
    return {
        "name": Path(rival.source).name,
        "checksum": rival.checksum,
        "recall": found.float().mean().item(),
        "rival_recall": found_by_rival.float().mean().item(),
        "beaten": gained - lost > _Z_95 * math.sqrt(gained + lost),
    }


def _comparison(gate: TrainedGate) -> dict[str, Any]:
    return gate.description.get("comparison", {})


def _beat(gate: TrainedGate, rival: TrainedGate) -> bool | None:
    """Returns whether `gate` beat `rival`, or None if it was not measured against it."""
    records = _comparison(gate).get("rivals", ())
    return next((row["beaten"] for row in records if row["checksum"] == rival.checksum), None)


def _displaces(later: TrainedGate, earlier: TrainedGate) -> bool:
    # Copying files changes their dates, so either of the two may hold the record.
    won = _beat(later, earlier)
    return not _beat(earlier, later) if won is None else won
