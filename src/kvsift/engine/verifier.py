"""The interface to a sequence's full cache, which says what the model would write uncut."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from kvsift.eviction.policy import Policy
from kvsift.store.store import Store

MOST_VERIFIED = 64
"""The most tokens in one pass of a verifier."""


@dataclass(frozen=True, kw_only=True)
class Check:
    """Says whether an answer is the one that the full cache gives."""

    same: bool
    position: int | None = None
    """If it is not, how many of its tokens come before the first that differs."""
    token: str | None = None
    token_id: int | None = None
    full_token: str | None = None
    """What the full cache would have written in place of `token`."""
    full_token_id: int | None = None
    passes: int = 0
    """The forward passes over the full cache."""
    repairs: int = 0
    """Under `exact`, how many drafted tokens the full cache replaced."""
    seconds: float = 0.0


class StoreUse(NamedTuple):
    """Says that a prefill recalls from a store, and adds to it."""

    store: Store
    salt: str | None = None
    """Prompts with different salts share nothing."""
    wants_verifier: bool = False


class Verifier(ABC):
    """The full cache of a prompt, and of as much of an answer as it has been shown."""

    @property
    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def run(self, tokens: list[int]) -> Tensor:
        """Appends tokens in one forward pass. Returns their [tokens, vocabulary] logits."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Drops the tokens from `length` on. At least one of the last pass's must stay."""

    @abstractmethod
    def select(self, policy: Policy, kept: int, answer_tokens: int) -> Any:
        """Returns a new sequence with `kept` of these tokens, scored by the latest queries."""

    @abstractmethod
    def fork(self) -> Self:
        """Returns an independent copy. Call it before the first pass."""
