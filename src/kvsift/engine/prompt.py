"""A prompt, and the extra forward passes that cutting it may take: chunks, guides and replays.

A guide is a copy of the question. It is prefilled so that its queries score the keys before it,
and is then dropped.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kvsift.errors import KvsiftError
from kvsift.eviction.options import UNMARKED, Marks, tokens_in
from kvsift.eviction.policy import Policy
from kvsift.eviction.schedule import LONGEST_GUIDE, CutSchedule
from kvsift.eviction.scorer import Scorer, traits
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.text.prompts import Prompts

REPLAY_ALL = "\n\nRepeat the text above exactly."
REPLAY_PART = "\n\nRepeat the text above exactly, starting after: "
REPLAY_TOKENS, REPLAY_LEAD_TOKENS = 2048, 8
_FEWEST_REPLAY_TOKENS = 16
_ENDING_TOKENS = 8


class PromptSource(Protocol):
    """A prompt whose end may depend on the activations of its start, as PartRep's does."""

    @property
    def preview(self) -> "Prompt | None":
        """The partial prompt to prefill first for its activations, or None if none are needed."""

    def resolve(self, activations: Activations | None) -> "Prompt":
        """Returns the whole prompt, given the preview's activations."""


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    policy: Policy | None = None
    """Overrides the sequence's policy, for this prompt's cut alone."""
    forget: range = range(0)
    """Positions to drop after the prefill. This is for prompts that no policy cuts."""
    question: int | None = None
    """How many of the last tokens are the question: 0 if there is none, None if unknown."""
    is_document: bool = False
    """Whether the prompt is cut before its questions are known."""
    marks: Marks = UNMARKED
    is_partial: bool = False
    """If set, nothing is cut. The sequence can only be forked, or given as a later `start`."""
    observers: tuple[Scorer, ...] | None = None
    """The scorers of all the policies that will cut forks of this partial prompt."""
    capture: CaptureSpec | None = None
    max_cached_tokens: int = 0
    """With `capture`, the most tokens to reuse from a parent. Reused tokens give no activations."""

    @classmethod
    def document(cls, ids: list[int]) -> "Prompt":
        return cls(ids, question=0, is_document=True)

    @property
    def preview(self) -> None:
        return None

    def resolve(self, activations: Activations | None) -> "Prompt":
        return self

    def may_lack_marks(self, prefilled: int, pinned: tuple[range, ...]) -> bool:
        """Returns whether a cut at `prefilled`, which kept `pinned`, may have evicted a mark."""
        return any(span.start < prefilled and span not in pinned for span in self.marks.pinned)

    def pinned_after(self, earlier: tuple[range, ...], schedule: CutSchedule) -> tuple[range, ...]:
        """Returns `earlier` and this prompt's marks, or raises if the budget cannot hold them."""
        length, marked = len(self.ids), self.marks.pinned
        if any(span.stop > length for span in marked):
            raise KvsiftError(f"A mark reaches past the prompt's {length:,} tokens.")
        pinned = tuple(dict.fromkeys(earlier + marked))
        schedule.require_room_for_marks(tokens_in(pinned), length)
        return pinned


class Chunk(NamedTuple):
    stop: int
    guide: list[int]
    """The question, which is prefilled after the chunk so that its queries score the chunk."""


def _takes_a_guide(policy: Policy) -> bool:
    return bool(policy.scorer and policy.scorer.window and "replayed" not in policy.needs)


def focus_guide(prompt: Prompt, policy: Policy) -> list[int]:
    """Returns the marked question, then the prompt's last tokens, which open the answer."""
    if (focus := prompt.marks.focus) is None or not _takes_a_guide(policy):
        return []
    ending = prompt.ids[max(focus.stop, len(prompt.ids) - _ENDING_TOKENS) :]
    return (prompt.ids[focus.start : focus.stop] + ending)[-LONGEST_GUIDE:]


def early_chunks(prompt: Prompt, start: int, schedule: CutSchedule, kept: int) -> Iterator[Chunk]:
    """Yields the chunks from `start` on, except the last, which holds the whole question."""
    guide = focus_guide(prompt, schedule.policy)
    if not guide and _takes_a_guide(schedule.policy) and prompt.question != 0:
        guide = prompt.ids[-schedule.tail(prompt.question) :]
    for stop in schedule.chunk_ends(start, len(prompt.ids), prompt.question):
        yield Chunk(stop, guide if stop > kept else [])


def replay_cue_tokens(prompts: Prompts) -> int:
    """Returns the most tokens that a replay has before its text."""
    return len(prompts.encode_within(REPLAY_PART)) + REPLAY_LEAD_TOKENS + len(prompts.closing)


def replay_size(length: int, prompts: Prompts, context: int | None) -> int:
    """Returns how many tokens one pass replays after a prompt of `length`. Raises if too few."""
    cue = replay_cue_tokens(prompts)
    size = REPLAY_TOKENS if context is None else min(REPLAY_TOKENS, context - length - cue)
    if size < _FEWEST_REPLAY_TOKENS:
        raise KvsiftError(
            f"The prompt's {length:,} tokens leave no room in the model's context for this "
            "policy's replay. Shorten it, or use another policy."
        )
    return size


def document_schedule(schedule: CutSchedule, length: int, prompts: Prompts) -> CutSchedule:
    """Returns the schedule for a document. `auto` replays it if the context has room."""
    policy = schedule.policy
    if policy.scorer is None or (scorer := traits(policy.scorer).for_documents) is None:
        return schedule
    replaying = dataclasses.replace(schedule, policy=dataclasses.replace(policy, scorer=scorer))
    try:
        replaying.require_possible()
        replay_size(length, prompts, None if policy.mode.renumber else schedule.context)
    except KvsiftError:
        return schedule
    return replaying
