"""Keeps the sequences of finished requests, for later requests that continue them.

All clients share this cache, and none may change or read another's answer. So a cut sequence serves
only a prompt that contains its whole answer, and an answer is reused whole or not at all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvsift.engine.sequence import Sequence

_MAX_ENTRIES = 256  # Every entry is compared with every new prompt.
_SPARE_TOKENS = 16  # An answer that is tokenised again can take more tokens than the model wrote.

Decode = Callable[[list[int]], str]


@dataclass
class CachedTurn:
    """A prompt's length and its answer."""

    prompt_tokens: int
    is_lossless: bool
    """Whether the prompt's cache is exactly what any prompt that begins with it would compute."""
    answer_ids: list[int]
    answer_text: str

    def is_continued_by(self, ids: list[int], decode: Decode) -> bool:
        """Returns whether the prompt `ids` holds this turn's whole answer, as tokens or text.

        A template may drop an answer's reasoning or trim it, and then only its text is the same.
        """
        answer, rest = self.answer_ids, ids[self.prompt_tokens :]
        if rest[: len(answer)] == answer:
            return bool(decode(answer).strip())  # Blank text would match too many prompts.
        text = self.answer_text.strip()
        start = rest[: len(text.encode(errors="replace")) + _SPARE_TOKENS]
        return bool(text) and decode(start).lstrip().startswith(text)


class _Entry(NamedTuple):
    key: object
    sequence: Sequence
    turn: CachedTurn | None
    """None for a document, which was cut with no question in view."""


class PrefixCache:
    def __init__(self) -> None:
        self.kv_bytes = 0
        self._entries: list[_Entry] = []  # The least recently used comes first.

    def put(self, key: object, sequence: Sequence, turn: CachedTurn | None = None) -> None:
        """Stores the sequence of a turn, or else of a document, for requests with this `key`."""
        self._entries.append(_Entry(key, sequence, turn))
        self.kv_bytes += sequence.nbytes
        if len(self._entries) > _MAX_ENTRIES:
            self.drop_oldest()

    def find_turn(self, key: object, ids: list[int], decode: Decode) -> Sequence | None:
        """Returns the longest sequence that the prompt `ids` may continue."""
        usable = [_usable_tokens(entry, key, ids, decode) for entry in self._entries]
        if not any(usable):
            return None
        sequence = self._use(usable.index(tokens := max(usable)))
        if tokens < sequence.length:
            sequence = sequence.fork()
            sequence.truncate(tokens)
        return sequence

    def find_document(self, key: object, ids: list[int]) -> Sequence | None:
        """Returns the document with exactly these tokens. A prefix would be cut differently."""
        for index, entry in enumerate(self._entries):
            if entry.turn is None and entry.key == key and entry.sequence.ids == ids:
                return self._use(index)
        return None

    def shrink_to(self, kv_bytes: int) -> None:
        while self.kv_bytes > kv_bytes and self.drop_oldest():
            pass

    def drop_oldest(self) -> bool:
        if not self._entries:
            return False
        self.kv_bytes -= self._entries.pop(0).sequence.nbytes
        return True

    def _use(self, index: int) -> Sequence:
        self._entries.append(self._entries.pop(index))
        return self._entries[-1].sequence


def _usable_tokens(entry: _Entry, key: object, ids: list[int], decode: Decode) -> int:
    """Returns how many tokens of the entry `ids` may reuse: all, only its prompt's, or none."""
    sequence, turn = entry.sequence, entry.turn
    if turn is None or entry.key != key:
        return 0
    # The last token is left out, since it must pass through the model for its logits.
    leading, prompt = ids[:-1], turn.prompt_tokens
    if (shared := sequence.reusable_prefix(leading)) < prompt:
        return 0
    continues = turn.is_continued_by(ids, decode)
    if continues and shared == sequence.length:
        return shared
    return sequence.reusable_prefix(leading[:prompt]) if continues or turn.is_lossless else 0
