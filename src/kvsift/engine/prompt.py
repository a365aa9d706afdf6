"""Prompts whose ends depend on what the model makes of their starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvsift.eviction.policy import Policy
from kvsift.models.capture import Activations, CaptureSpec


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    policy: Policy | None = None
    """In place of the cache's own."""
    forget: range = range(0)
    """Positions to drop once the prompt is read, where no policy cuts it."""
    question: int | None = None
    """How many of the last tokens ask something: 0 if none do, None if unknown."""
    awaits_questions: bool = False

    @classmethod
    def document(cls, ids: list[int], policy: Policy | None = None) -> "Prompt":
        """A text that is cut now and asked about later."""
        return cls(ids, policy, question=0, awaits_questions=True)


class PrefillStart(Protocol):
    def __call__(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        """Read the start of a prompt, and watch it pass. The prompt then goes on from there.

        At most `reuse` tokens come from an earlier cache, unseen. With `last`, it is a document.
        """


PromptBuilder = Callable[[PrefillStart], Prompt]
