"""What the scheduler needs of a model and its cache: prefill and decode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from kvsift.cache.transfer import Tokens
from kvsift.engine.prompt import Prompt, PromptBuilder
from kvsift.engine.sequence import Sequence, Usage
from kvsift.engine.stats import Stats
from kvsift.eviction.policy import Policy
from kvsift.models.runner import Output
from kvsift.models.support import Context

S = TypeVar("S", bound=Sequence)
Pause = Callable[[], None] | None
"""Called after each layer of a prefill. It may decode other sequences, or raise to cancel."""


@dataclass(frozen=True)
class PrefillJob:
    prompt: Prompt | PromptBuilder
    parents: list[Any] = field(default_factory=list)
    """Sequences that the prompt may begin with. They are left as they are."""
    policy: Policy | None = None
    """In place of the engine's own."""
    answer_tokens: int = 0
    """The most that will be decoded, if known. Some of their room is made beside the prompt."""
    logits: int = 1
    hidden_states: bool = False
    call_tokens: int | None = None
    """The most tokens in one forward pass."""


@dataclass
class WarmUp:
    """Spent compiling and capturing."""

    seconds: float = 0.0
    steps: int = 0


class Engine(ABC, Generic[S]):
    pack_tokens = 0
    """Prompts of this many tokens in all may share one forward pass."""
    looks_ahead = False
    """Whether a step is best queued before the host has read the tokens of the last."""
    compiled = False

    def __init__(self, model: Any, context: Context) -> None:
        self.model, self.context = model, context
        self.warmup = WarmUp()

    @abstractmethod
    def prefill(self, jobs: list[PrefillJob], pause: Pause = None) -> list[tuple[S, Output]]: ...

    def make_room(self, sequence: S) -> None:
        """What `decode` does for each sequence first, so that a failure can be put down to one."""

    def settle(self, sequence: S) -> None:
        """Make any late cut now."""

    @abstractmethod
    def decode(self, sequences: list[S], tokens: Tokens) -> Output:
        """Append a token to each sequence."""

    @abstractmethod
    def logits_after(self, sequence: S, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary], if these followed. Only a late cut evicts. Nothing is kept."""

    @abstractmethod
    def usage(self, sequence: S) -> Usage: ...

    @abstractmethod
    def stats(self, sequences: list[S]) -> Stats: ...

    def warm_up(self, rows: int = 1) -> float:
        """Compile and capture for batches of up to so many rows. Returns the seconds it took."""
        return 0.0

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """What one token's keys and values take in all the layers."""

    @property
    @abstractmethod
    def state_bytes(self) -> int:
        """The most that a sequence's recurrent state takes while it decodes."""

    def preallocate(self, total_bytes: int, reclaim: Callable[[], bool]) -> None:
        """Allocate the cache once. When it is full, `reclaim` frees some or returns False."""

    def paused(self) -> AbstractContextManager[None]:
        """Within a `Pause`, lets other sequences use the model."""
        return nullcontext()
