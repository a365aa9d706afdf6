"""What is measured on a CPU. Imports nothing heavy, and runs in kvpress's environment too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

BUDGET = 512
STEPS, LONG_STEPS = 64, 256  # Both are timed, so that the late cut's share shows.
NEW_TOKENS = 1 + LONG_STEPS
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PEERS = ("stock", "kvpress")
SETTINGS: dict[str, dict[str, Any]] = {
    "uncut": {"budget": None},
    "auto": {},
    "auto-compiled": {"compile": True},
    "auto-chunked": {"chunk": 768},
    "auto-renumbered": {"renumber": True},
    "h2o": {"policy": "h2o"},
    "trail": {"policy": "trail"},
    "trail-chunked": {"policy": "trail", "chunk": 768},
}
"""The arguments of `sift`."""
BASELINE = "baseline-"
"""Before a setting's name: as run by the revision that `--baseline` names."""


class Case(NamedTuple):
    contender: str
    tokens: int


class Suite(NamedTuple):
    cases: list[Case]
    rounds: int


def _side_by_side(tokens: int) -> list[Case]:
    # Those that are compared most closely are neighbours.
    whole = "stock", "h2o", "auto-compiled", "kvpress", "auto", f"{BASELINE}auto", "trail"
    chunked = "trail-chunked", f"{BASELINE}auto-chunked", "auto-chunked"
    return [Case(name, tokens) for name in (*whole, *chunked)]


SUITES = {
    "cpu": Suite(_side_by_side(8000), rounds=3),
    "quick": Suite(_side_by_side(1000), rounds=1),
    "uncut": Suite([Case("stock", 8000), Case("uncut", 8000)], rounds=5),
    "long": Suite([Case("auto-renumbered", tokens) for tokens in (8000, 80_000)], rounds=1),
}


@dataclass(frozen=True)
class Job:
    """One process's work."""

    contender: str
    tokens: int
    round: int
    model: str = SMALL
