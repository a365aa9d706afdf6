"""The interface of an engine, which runs one model over its KV cache: extend, decode and cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.cache.transfer import Tokens, to_device
from kvsift.engine.capabilities import Capabilities
from kvsift.engine.prompt import Prompt, document_schedule
from kvsift.engine.sequence import Sequence, Stats, Usage
from kvsift.engine.verifier import StoreUse, Verifier
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.models.capture import Activations
from kvsift.models.runner import Output
from kvsift.models.support import Context
from kvsift.text.prompts import Prompts

S = TypeVar("S", bound=Sequence)
Pause = Callable[[], None] | None
"""A callback after each layer of a prefill. It may decode other sequences, or raise to cancel."""


@dataclass(frozen=True)
class Extension:
    """A prompt to prefill, and the sequences that may already hold its start."""

    prompt: Prompt
    parents: list[Any] = field(default_factory=list)
    """The prefill continues the parent that shares the longest prefix. No parent is changed."""
    policy: Policy | None = None
    """Overrides the engine's default policy."""
    answer_tokens: int = 0
    """The most tokens that will be decoded. If 0, there is no late cut and no spare slot."""
    start: Any = None
    """A partial prompt's sequence, to continue in preference to the parents. It is consumed."""
    logits: int = 1
    """How many of the last tokens' logits to return."""
    hidden_states: bool = False
    pass_tokens: int | None = None
    """The most tokens in one forward pass."""
    store: StoreUse | None = None
    """If set, no parent may have been cut or quantised."""


class Extended(NamedTuple):
    sequence: Any
    output: Output
    activations: Activations | None = None
    recalled_tokens: int = 0
    """How many tokens came from the store."""
    verifier: Verifier[Any] | None = None
    """The prompt's full cache, if the job wanted it and the prefill saw all of it."""


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    compile: bool = False
    cuda_graphs: bool = True


DEFAULT_DECODING = DecodeOptions()


@dataclass
class WarmUp:
    """The time and the decode steps spent on compiling and on capturing CUDA graphs."""

    seconds: float = 0.0
    steps: int = 0


class Engine(ABC, Generic[S]):
    """Runs one model over its KV cache. Callers read `capabilities`, never the engine's class."""

    model: object
    """The underlying model, which is opaque to callers."""
    capabilities: Capabilities

    def __init__(self, policy: Policy, context: Context, prompts: Prompts | None) -> None:
        self.prompts, self.warmup = prompts, WarmUp()
        self.policy = policy
        """The default policy. Any policy that overrides it has the same mode."""
        self.context, self._model_context = context.under(policy.mode), context.length
        self.pack_tokens = 0
        """Short prompts may share one forward pass, up to this many tokens in total."""
        self.overlaps_steps = False
        """Whether to queue each decode step before the host has read the last step's tokens."""

    @abstractmethod
    def extend(self, jobs: list[Extension], pause: Pause = None) -> list[Extended]:
        """Prefills each prompt and cuts it. A failure leaves every parent as it was."""

    @abstractmethod
    def decode(self, sequences: list[S], tokens: Tokens) -> Output:
        """Appends a token to each sequence, after any cut that is due."""

    def feed(self, sequences: list[S], tokens: list[int]) -> Tensor:
        """Decodes tokens that the host chose. Returns the [rows, vocabulary] logits."""
        step = Tokens(to_device(tokens, self.devices[0]), tokens)
        return self.decode(sequences, step).logits[:, -1]

    def cut(self, sequences: list[S], answers_ended: bool = False) -> None:
        """Makes the cuts that are due, together. If `answers_ended`, makes the late cuts early."""

    @abstractmethod
    def logits_after(self, sequence: S, tokens: list[int]) -> Tensor:
        """Returns the [tokens, vocabulary] logits of decoding `tokens`. `sequence` is unchanged."""

    def export(self, sequence: S) -> Snapshot:
        """Copies a sequence out of the cache. This and `restore` need `capabilities.cuts`."""
        raise NotImplementedError

    def restore(self, snapshot: Snapshot) -> S:
        raise NotImplementedError

    def store_snapshot(self, snapshot: Snapshot, use: StoreUse) -> None:
        """Adds an exported full cache to the store, if all its layers attend to all its tokens."""
        raise NotImplementedError

    def require(self, policy: Policy) -> None:
        """Refuses a policy that cannot run on this engine and model."""
        self.capabilities.require(policy)
        if policy.scorer is not None:
            self.schedule(policy).require_possible()

    def schedule(self, policy: Policy | None = None, prompt: Prompt | None = None) -> CutSchedule:
        """Returns the cut schedule for `prompt.policy`, or else `policy`, or else the default."""
        policy = (prompt and prompt.policy) or policy or self.policy
        schedule = CutSchedule(policy, self.layer_bytes, self._model_context)
        if prompt and prompt.is_document and self.prompts:
            schedule = document_schedule(schedule, len(prompt.ids), self.prompts)
        return replace(schedule, policy=self.capabilities.fitted(schedule.policy))

    @abstractmethod
    def usage(self, sequence: S) -> Usage: ...

    @abstractmethod
    def stats(self, sequences: list[S]) -> Stats: ...

    @property
    @abstractmethod
    def devices(self) -> list[torch.device]:
        """The devices that hold the cache. Token ids go to the first."""

    @property
    @abstractmethod
    def layer_bytes(self) -> tuple[int, ...]:
        """The bytes of one token's keys and values in each layer."""

    @property
    def token_bytes(self) -> int:
        return sum(self.layer_bytes)

    @property
    @abstractmethod
    def state_bytes(self) -> int:
        """The peak bytes of one sequence's recurrent state while it decodes."""

    def full_bytes(self, tokens: int) -> int:
        """Returns the bytes of a sequence's cache with nothing evicted."""
        return tokens * self.token_bytes

    def used_bytes(self, running: list[S]) -> int:
        """Returns the bytes of cache in use, given the sequences that are decoding."""
        return sum(self.usage(sequence).held_bytes for sequence in running)

    def predicted_bytes(self, policy: Policy, lengths: list[int], cached: int = 0) -> int | None:
        """Predicts a batch's peak bytes, or returns None. `cached` tokens come from parents."""
        return None

    def stored_bytes(self, length: int) -> int:
        """Returns the bytes that a prompt's segments take in the store."""
        return 0

    def predicted_bytes_with_store(self, policy: Policy, length: int) -> int | None:
        """Predicts a prompt's peak bytes if its full cache stays in the store, or returns None."""
        return None

    def pass_tokens(self, length: int) -> int | None:
        """Returns the tokens in each forward pass, if an uncut prompt is divided into several."""
        return None

    def preallocate(self, total_bytes: int, reclaim: Callable[[], bool]) -> None:
        """Allocates the cache once. When it is full, `reclaim` frees some or returns False."""

    @property
    def compiled(self) -> bool:
        return False

    @property
    def needs_warm_up(self) -> bool:
        return False

    def warm_up(self, rows: int = 1) -> float:
        """Compiles and captures graphs for batches of up to `rows`. Returns the seconds taken."""
        return 0.0

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Takes the model's lock, switches gradients off, and explains out-of-memory errors."""

    def paused(self) -> AbstractContextManager[None]:
        """Lets other sequences use the model, within a `Pause`."""
        return nullcontext()
