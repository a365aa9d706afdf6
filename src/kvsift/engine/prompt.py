"""Prompts whose ends depend on what the model makes of their starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from kvsift.eviction.marks import UNMARKED, Marks
from kvsift.eviction.policy import Policy
from kvsift.models.capture import Activations, CaptureSpec


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    policy: Policy | None = None
    """In place of the sequence's own, for this prompt alone."""
    forget: range = range(0)
    """Positions to drop after prefill, where no policy evicts."""
    question: int | None = None
    """How many of the last tokens ask something: 0 if none do, None if unknown."""
    awaits_questions: bool = False
    marks: Marks = UNMARKED

    @classmethod
    def document(cls, ids: list[int], policy: Policy | None = None) -> "Prompt":
        """A text that is evicted from now, and asked about later."""
        return cls(ids, policy, question=0, awaits_questions=True)


class PrefillStart(Protocol):
    def __call__(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        """Prefill the start of a prompt and capture its activations. The rest continues from it.

        At most `reuse` tokens come from a parent, uncaptured. With `last`, it is a whole document.
        """


PromptBuilder = Callable[[PrefillStart], Prompt]
