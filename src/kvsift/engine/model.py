"""The handle through which everything above the engines uses a loaded model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions, Engine
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.identity.fingerprint import Fingerprint
from kvsift.identity.model import Identity
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.support import Context
from kvsift.probe.flops import Flops
from kvsift.text.prompts import Prompts


@dataclass(frozen=True)
class Description:
    """What a run's folder records of its model."""

    identity: Identity
    weights: str
    dtype: str
    device: str


class Model(ABC):
    name: str
    """The name or folder that it was loaded from. It is empty for a model built in memory."""
    architecture: str
    prompts: Prompts
    """Its tokenizer and chat template."""
    context: Context
    vocabulary: int

    @abstractmethod
    def engine(
        self,
        policy: Policy = KEEP_ALL,
        must_cut: bool = False,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> Engine[Any]:
        """Makes an engine with a cache of its own. It is cheap, after the model's first."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def stop_tokens(self) -> list[int]: ...

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Wraps a stretch of work on a model that the user's other threads may also call."""

    @abstractmethod
    def activations(self, ids: list[int], capture: CaptureSpec) -> Activations:
        """Runs only as many layers as `capture` needs, and keeps no cache."""

    @abstractmethod
    def counting_layers(self, on_layer: Callable[[], None]) -> AbstractContextManager[int]:
        """Calls `on_layer` before each layer runs. The context gives the number of layers."""

    @property
    @abstractmethod
    def flops(self) -> Flops: ...

    @abstractmethod
    def identity(self, with_tokenizer: bool = True) -> Identity:
        """Returns what a gate is matched by, which no precision or quantisation changes."""

    @property
    @abstractmethod
    def adapter(self) -> str | None:
        """A digest of the active adapters, if there are any."""

    @abstractmethod
    def eviction_gate_checksum(self) -> str: ...

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def fingerprint(self) -> Fingerprint:
        """Returns everything that cached keys and values depend on."""

    @abstractmethod
    def difference_from(self, fingerprint: Fingerprint) -> str | None:
        """Names the first thing that the fingerprint has and this model does not."""

    @abstractmethod
    def watch(self) -> Callable[[str], None]:
        """Returns a check that refuses the model if it changes after this call.

        The check takes the word for what holds the cache, such as "chat".
        """
