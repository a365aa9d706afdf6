"""Keeps the sequences of finished requests, for later requests that continue them.

All clients share it. So that one cannot change or read another's answer, a cut cache serves only
a prompt that holds the whole answer which it gave, and an answer is reused whole or not at all.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvsift.engine.sequence import Sequence

_MOST_ENTRIES = 256  # Each is compared with each new prompt.
_SPARE_TOKENS = 16  # An answer that is tokenised again can take more tokens than the model wrote.


@dataclass
class Exchange:
    """A prompt's length and its answer. The answer is empty until the request has finished."""

    prompt_tokens: int
    is_lossless: bool
    """Whether the prompt's cache is exactly what any prompt that begins with it would compute."""
    answer_ids: list[int] = field(default_factory=list)
    answer_text: str = ""


class Lookup(NamedTuple):
    """What a new request is matched by."""

    settings: object
    ids: list[int]
    decode: Callable[[list[int]], str]

    def continues(self, exchange: Exchange) -> bool:
        """Whether the exchange's whole answer follows its prompt here, as tokens or as text.

        A template may drop an answer's reasoning or trim it, and then only its text is the same.
        """
        answer, rest = exchange.answer_ids, self.ids[exchange.prompt_tokens :]
        if rest[: len(answer)] == answer:
            return bool(self.decode(answer).strip())  # Any text may go on with a blank line.
        text = exchange.answer_text.strip()
        start = rest[: len(text.encode(errors="replace")) + _SPARE_TOKENS]
        return bool(text) and self.decode(start).lstrip().startswith(text)


class _Entry(NamedTuple):
    settings: object
    sequence: Sequence
    exchange: Exchange | None
    """None for a document, which was cut with no question in view."""


class PrefixCache:
    def __init__(self) -> None:
        self.kv_bytes = 0
        self._entries: list[_Entry] = []  # The least recently used first.

    def put(self, settings: object, sequence: Sequence, exchange: Exchange | None = None) -> None:
        """Stores an exchange's sequence, or else a document's, for equal `settings`."""
        self._entries.append(_Entry(settings, sequence, exchange))
        self.kv_bytes += sequence.nbytes
        if len(self._entries) > _MOST_ENTRIES:
            self.drop_oldest()

    def find_exchange(self, lookup: Lookup) -> Sequence | None:
        """Returns the longest sequence that this prompt may go on from."""
        usable = [_usable_tokens(entry, lookup) for entry in self._entries]
        if not any(usable):
            return None
        sequence = self._use(usable.index(tokens := max(usable)))
        if tokens < sequence.length:
            sequence = sequence.fork()
            sequence.truncate(tokens)
        return sequence

    def find_document(self, settings: object, ids: list[int]) -> Sequence | None:
        """Returns the sequence of this very document. A shorter one was cut without its rest."""
        for at, entry in enumerate(self._entries):
            if entry.exchange is None and entry.settings == settings and entry.sequence.ids == ids:
                return self._use(at)
        return None

    def shrink_to(self, kv_bytes: int) -> None:
        while self.kv_bytes > kv_bytes and self.drop_oldest():
            pass

    def drop_oldest(self) -> bool:
        if not self._entries:
            return False
        self.kv_bytes -= self._entries.pop(0).sequence.nbytes
        return True

    def _use(self, at: int) -> Sequence:
        self._entries.append(self._entries.pop(at))
        return self._entries[-1].sequence


def _usable_tokens(entry: _Entry, lookup: Lookup) -> int:
    """Returns the length of the entry's whole sequence, or of its prompt alone, or 0."""
    settings, sequence, exchange = entry
    if exchange is None or settings != lookup.settings:
        return 0
    # The last token is left out, since it must pass through the model for its logits.
    ids, prompt = lookup.ids[:-1], exchange.prompt_tokens
    if (shared := sequence.shared_with(ids)) < prompt:
        return 0
    continues = lookup.continues(exchange)
    if continues and shared == sequence.length:
        return shared
    return sequence.shared_with(ids[:prompt]) if continues or exchange.is_lossless else 0
