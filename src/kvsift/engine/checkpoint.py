"""A model that has been opened and checked, but whose weights are not yet loaded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch

from kvsift.engine.memory import MemoryPlan
from kvsift.engine.model import Model
from kvsift.eviction.policy import Policy
from kvsift.identity.model import Identity
from kvsift.models.support import Context
from kvsift.text.prompts import Prompts


@dataclass(frozen=True, kw_only=True)
class Checkpoint(ABC):
    name: str
    revision: str | None
    commit: str | None
    """The commit that the Hub resolved the revision to, or None for a local model."""
    adapter: str | None = None
    quantize: str | None = None
    device: torch.device | None
    """Where kvsift's tensors go. None spreads the model over the GPUs."""
    prompts: Prompts
    context: Context
    asked: dict[str, Any]
    """The hardware options as the user gave them, so that each Ray worker resolves "auto"."""
    chat_template: str | None = None
    """The template that the user gave in place of the model's."""

    @property
    @abstractmethod
    def identity(self) -> Identity:
        """As much of the model's identity as is known without its weights."""

    @property
    @abstractmethod
    def layer_types(self) -> list[str]:
        """Each layer's kind, by transformers' names. An unknown kind is "full_attention"."""

    @property
    @abstractmethod
    def precision(self) -> str:
        """How the weights are stored, such as "bfloat16"."""

    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def memory(self) -> MemoryPlan | None:
        """Returns the model's sizes, or None if they cannot be found."""

    @abstractmethod
    def require(self, policy: Policy) -> None:
        """Refuses a policy that can be ruled out before the weights load."""

    @abstractmethod
    def load(self) -> Model: ...
