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
    """The facts about a model that an evaluation records in its folder."""

    identity: Identity
    weights: str
    dtype: str
    device: str


class Model(ABC):
    name: str
    """The Hub name or path that the model came from, or "" for a model built in memory."""
    architecture: str
    prompts: Prompts
    """The tokenizer and the chat template."""
    context: Context
    vocabulary: int

    @abstractmethod
    def engine(
        self,
        policy: Policy = KEEP_ALL,
        must_cut: bool = False,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> Engine[Any]:
        """Returns a new engine with an empty cache. Only a model's first engine is slow to make."""

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def stop_tokens(self) -> list[int]: ...

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Returns a context in which other threads' calls on the model wait for kvsift's."""

    @abstractmethod
    def activations(self, ids: list[int], capture: CaptureSpec) -> Activations:
        """Returns the activations of `ids`. It runs as few layers as it can, and keeps no cache."""

    @abstractmethod
    def counting_work(
        self, on_work: Callable[[int], None], passes: int, tokens: int
    ) -> AbstractContextManager[int]:
        """Calls `on_work` with each amount of a prefill that is done. The context gives the total.

        The prefill has `tokens` in all, and takes `passes` on an engine that counts those.
        """

    @property
    @abstractmethod
    def flops(self) -> Flops: ...

    @abstractmethod
    def identity(self, with_tokenizer: bool = True) -> Identity:
        """Returns the identity that gates are matched by. Dtype and quantisation do not count."""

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
        """Returns a record of everything that cached keys and values depend on."""

    @abstractmethod
    def difference_from(self, fingerprint: Fingerprint) -> str | None:
        """Returns the first way in which this model differs from `fingerprint`, if any."""

    @abstractmethod
    def watch(self) -> Callable[[str], None]:
        """Returns a check that refuses the model if it changes after this call.

        The check's argument names the cache's owner in the error message, such as "chat".
        """
