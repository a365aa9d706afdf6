"""The interface to a sequence's full cache, which says what the model would write uncut."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from kvsift.eviction.policy import Policy
from kvsift.eviction.scorers import Trail
from kvsift.store.store import Store
from kvsift.store.uncut import UncutKV

StateT = TypeVar("StateT")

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


class Verifier(ABC, Generic[StateT]):
    """The full cache of a prompt, and of as much of an answer as it has been shown."""

    def __init__(self, uncut: UncutKV, ids: list[int], state: StateT, has_state: bool) -> None:
        """Takes the prompt, and the state after it of any layers that cannot simply drop tokens."""
        self._uncut, self._ids, self._state, self._has_state = uncut, ids, state, has_state
        self._before_pass = len(ids), state
        self._selects = False
        self._queries: dict[int, Tensor] = {}
        """Each layer's latest queries, for `select`. The last belongs to the last token."""

    @property
    def length(self) -> int:
        return len(self._ids)

    def fork(self, selects: bool) -> Self:
        """Returns an independent copy, before the first pass. Only one that `selects` can."""
        fork = copy.copy(self)
        vars(fork).update(_uncut=self._uncut.fork(), _queries={}, _selects=selects)
        return fork

    def run(self, tokens: list[int]) -> Tensor:
        """Appends tokens in one forward pass. Returns their [tokens, vocabulary] logits."""
        self._before_pass = self.length, self._state
        logits, self._state = self._forward(tokens)
        self._ids = self._ids + tokens
        return logits

    def rewind(self, length: int) -> None:
        """Drops the tokens from `length` on. At least one of the last pass's must stay."""
        if length == self.length:
            return
        # Layers with state go back to the start of the pass, and run its first tokens again.
        start, state = self._before_pass if self._has_state else (length, self._state)
        again, dropped = self._ids[start:length], self.length - start
        self._truncate(start, state)
        self._ids, self._state = self._ids[:start], state
        self._queries = {layer: q[:, :, :-dropped] for layer, q in self._queries.items()}
        if again:
            self.run(again)

    @abstractmethod
    def select(self, policy: Policy, kept: int, answer_tokens: int) -> Any:
        """Returns a new sequence with `kept` of these tokens, scored by the latest queries."""

    @abstractmethod
    def _forward(self, tokens: list[int]) -> tuple[Tensor, StateT]:
        """Adds tokens to the cache. Returns their logits, and the state after them."""

    @abstractmethod
    def _truncate(self, length: int, state: StateT) -> None:
        """Drops the keys and values from `length` on. `state` is the state at that length."""

    def _keep_queries(self, layer: int, queries: Tensor) -> None:
        """Takes a pass's [heads, group, new, dim] queries, and keeps a window before them."""
        earlier = self._queries.get(layer, queries[:, :, :0])[:, :, -Trail.window :]
        self._queries[layer] = torch.cat([earlier, queries], dim=2)
