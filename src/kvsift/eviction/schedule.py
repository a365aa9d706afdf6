"""Decides when a sequence is cut, and to how many tokens.

It works from lengths alone, so every engine, the memory plan and the server's admission share it.
All counts are tokens per KV head, averaged over the heads and layers.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import QUESTION_TOKENS

LONGEST_GUIDE = 256
"""The most tokens of a question that are prefilled after a chunk, to score that chunk."""
_LONGEST_HEAD = 4  # A head holds at most this many budgets or chunks, to bound a cut's padding.
_SHORT_STRIDE, _LONGEST_STRIDE = 16, 256  # A cut costs as much as a few decode steps.


class Cut(NamedTuple):
    length: int
    """The sequence's length when the cut is due, evicted tokens included."""
    kept: int


@dataclass(frozen=True)
class CutSchedule:
    policy: Policy
    layer_bytes: tuple[int, ...] = (1,)
    """The bytes that one token takes in each layer."""
    context: int | None = None

    @property
    def token_bytes(self) -> int:
        return sum(self.layer_bytes)

    def kept(self, length: int, wide: bool = False) -> int:
        """Returns how many of `length` tokens a cut keeps.

        A `wide` cut precedes an answer, or the next chunk. It keeps more if a late cut will follow.
        """
        policy = self.policy
        if policy.scorer is None:
            return length
        # A fraction of a short prompt can fall below the window, which is no fault of the setting.
        kept = max(policy.least, policy.budget.tokens(length, self.token_bytes) - self.stride)
        if wide and policy.late_cut:
            room = self._renumbering_room
            kept = max(kept, min(kept * policy.late_cut.slack, policy.wide_limit, room))
        return min(length, kept)

    def cuts_late(self, prompt: int) -> bool:
        """Returns whether the answer to a prompt of this length has a late cut."""
        return self.policy.late_cut is not None and self.kept(prompt) < prompt

    def replays(self, length: int) -> bool:
        """Returns whether a cut at this length makes the model repeat the text, to score it."""
        return "replayed" in self.policy.needs and self.kept(length) < length

    def next_cut(self, prefilled: int, is_wide: bool, shift: int = 0) -> Cut | None:
        """Returns the next cut while decoding, after a prefill or cut at length `prefilled`.

        `is_wide` says that a late cut is pending. `shift` is how far renumbering has moved keys.
        """
        policy = self.policy
        if is_wide and policy.late_cut:
            return self.late_cut(prefilled, prefilled + policy.late_cut.steps)
        if policy.mode.hold:
            length = max(policy.budget.tokens(0, self.token_bytes), prefilled + self.stride)
        elif policy.mode.renumber and self.context:
            length = self.context + shift
        else:
            return None
        return Cut(length, self.kept(length))

    def late_cut(self, prompt: int, length: int) -> Cut:
        """Returns the late cut at `length`. The answer counts toward the budget only if holding."""
        if self.policy.mode.hold:
            return Cut(length, self.kept(length))
        return Cut(length, self.kept(prompt) + length - prompt)

    def cuts(self, prompt: int) -> Iterator[Cut]:
        """Yields every cut from a prompt's end on, ignoring `renumber`. `hold` makes it endless."""
        cut: Cut | None = Cut(prompt, self.kept(prompt, wide=True))
        while cut is not None:
            yield cut
            cut = self.next_cut(cut.length, cut.length == prompt and self.cuts_late(prompt))

    def chunk_ends(self, start: int, length: int, question: int | None) -> range:
        """Returns the end of every chunk but the last, for a prefill from `start` to `length`."""
        size = self.policy.mode.chunk
        return range(start + size, length - self.tail(question), size) if size else range(0)

    def tail(self, question: int | None) -> int:
        """Returns how many of a prompt's last tokens always lie in its last chunk."""
        window = self.policy.scorer.window if self.policy.scorer else 0
        return max(1, window, min(QUESTION_TOKENS if question is None else question, LONGEST_GUIDE))

    @property
    def stride(self) -> int:
        """The slots that a cut leaves free under `hold`, and so the steps between two cuts."""
        if not self.policy.mode.hold:
            return 0
        spare = self.policy.budget.tokens(0, self.token_bytes) - self.policy.least
        return min(_LONGEST_STRIDE, max(spare // 8, min(_SHORT_STRIDE, (spare + 1) // 2)))

    def longest_head(self, kept: int) -> int:
        """Returns the cap on one head's tokens. With no cap, a head can gather a dozen budgets."""
        chunk = self.policy.mode.chunk
        if chunk and self.policy.shares_across_layers:
            return min(_LONGEST_HEAD * max(kept, chunk), self._renumbering_room)
        return self._renumbering_room

    def held(self, length: int, wide: bool = False) -> int:
        """Returns the tokens held after a cut. A scorer's `allocate` can push this above `kept`."""
        kept, scorer = self.kept(length, wide), self.policy.scorer
        if scorer is None or kept == length or self.policy.shares_across_layers:
            return kept
        budgets = scorer.allocate(kept, length, len(self.layer_bytes))
        pairs = zip(budgets, self.layer_bytes, strict=False)
        total = sum(min(length, budget) * layer_bytes for budget, layer_bytes in pairs)
        return max(kept, -(-total // self.token_bytes))

    def peak_tokens(self, prompt: int, new: int, held: int | None = None) -> int:
        """Returns the most tokens held while `new` are decoded, counting from any late cut.

        `held` is what the prompt's cut leaves, if that has been measured.
        """
        peak = (self.held(prompt) if held is None else held) + new
        return min(peak, self.held(prompt + new) + self.stride) if self.policy.mode.hold else peak

    def peak_before_late_cut(self, prompt: int) -> int:
        """Returns the most tokens held before the late cut, or 0 if the cache is never wide."""
        late, wide = self.policy.late_cut, self.held(prompt, wide=True)
        return wide + late.steps if late and wide > self.held(prompt) else 0

    def require_possible(self) -> None:
        """Refuses a budget that this model's sizes or context rule out."""
        policy = self.policy
        budget = policy.budget.tokens(0, self.token_bytes)
        if policy.budget.unit == "bytes":
            origin = f" ({int(policy.budget.amount):,} bytes at {self.token_bytes:,} a token)"
            policy.require_budget(budget, origin)
        if budget > self._renumbering_room:
            replay = ", and their replay," * ("replayed" in policy.needs)
            raise KvsiftError(
                f"To renumber, the budget ({budget:,}), a chunk ({policy.mode.chunk:,}) and "
                f"{max(LONGEST_GUIDE, policy.least)} tokens of a question{replay} must fit the "
                f"model's context of {self.context:,}. Lower the budget or the chunk."
            )

    def require_room_for_marks(self, marked: int, length: int) -> None:
        hold, least = self.policy.mode.hold, self.policy.least
        kept = self.kept(sys.maxsize if hold else length)
        if marked and kept < marked + least and (hold or kept < length):
            raise KvsiftError(
                f"The {marked:,} marked tokens, and the {least} that this policy always "
                f"keeps, do not fit its {kept:,}. Raise the budget or mark less."
            )

    @property
    def _renumbering_room(self) -> int:
        """The longest head that leaves positions for the next chunk, its guide and any replay."""
        policy = self.policy
        if not (policy.mode.renumber and policy.mode.chunk and self.context):
            return sys.maxsize
        passes = 2 if "replayed" in policy.needs else 1
        return self.context - passes * (policy.mode.chunk + max(LONGEST_GUIDE, policy.least))
