"""Holds the parts of a prompt that the user has pinned, as token positions."""

from dataclasses import dataclass

from kvsift.errors import KvsiftError

MOST_MARKS = 32


@dataclass(frozen=True)
class Marks:
    keep: tuple[range, ...] = ()
    """Every head keeps these spans, which count against the budget."""
    focus: range | None = None
    """The question. It is kept too, and is prefilled again before each cut to score the rest."""

    def __post_init__(self) -> None:
        if len(self.keep) > MOST_MARKS:
            raise KvsiftError(f"At most {MOST_MARKS} parts of a prompt can be marked to keep.")
        for span in self.pinned:
            if not (isinstance(span, range) and span.step == 1 and 0 <= span.start < span.stop):
                raise KvsiftError(f"A mark must be a range of token positions, not {span!r}.")

    @property
    def pinned(self) -> tuple[range, ...]:
        return self.keep if self.focus is None else (*self.keep, self.focus)


UNMARKED = Marks()


def tokens_in(spans: tuple[range, ...]) -> int:
    return len(set().union(*spans))
