"""Finds the tokens that the user marked by quoting them in `keep` and `focus`."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvsift.engine.sampling_params import CheckMode, Options
from kvsift.errors import KvsiftError
from kvsift.eviction.options import MOST_MARKS, Marks
from kvsift.io.texts import require_text
from kvsift.text.prompts import Prompts


class AskOptions(Options, total=False):
    keep: str | Sequence[str]
    focus: str | None
    stop: str | Sequence[str]
    check: CheckMode | None
    on_reasoning: Callable[[str], object] | None


class Quotes(NamedTuple):
    keep: tuple[str, ...] = ()
    focus: str | None = None

    @classmethod
    def of(cls, keep: str | Sequence[str] = (), focus: str | None = None) -> "Quotes":
        texts = [keep] if isinstance(keep, str) else keep
        if len(texts) > MOST_MARKS:
            raise KvsiftError(f"At most {MOST_MARKS} parts of a prompt can be marked to keep.")
        return cls(
            tuple(require_text("text to keep", text).strip() for text in texts),
            None if focus is None else require_text("focus", focus).strip(),
        )

    def found_in(self, ids: list[int], prompts: Prompts) -> Marks:
        """Returns the positions of each quotation's first occurrence in `ids`."""
        if not (self.keep or self.focus):
            return Marks()
        prompt, ends = prompts.decode(ids), range(1, len(ids) + 1)

        def characters(end: int) -> int:
            # A token may end in the middle of a character.
            return len(prompts.decode(ids[:end]).rstrip("\ufffd"))

        def span(text: str) -> range:
            # The tokenizer may normalise the text, so it takes the same round trip as the prompt.
            text = prompts.decode(prompts.plain(text)).strip()
            if (offset := prompt.find(text)) < 0:
                raise KvsiftError(f"The prompt does not hold the marked text {text[:60]!r}.")
            start = bisect_right(ends, offset, key=characters)
            while start and prompts.decode(ids[:start]).endswith("\ufffd"):
                start -= 1
            return range(start, bisect_left(ends, offset + len(text), key=characters) + 1)

        return Marks(tuple(map(span, self.keep)), span(self.focus) if self.focus else None)
