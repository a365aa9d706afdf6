"""The user's options for a cut: the marks, the mode and the budget. None imports torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from kvsift.errors import KvsiftError, require_count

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


DEFAULT_CHUNK = 512


@dataclass(frozen=True, kw_only=True)
class Mode:
    chunk: int | None = None
    """Prefill the prompt in chunks of this many tokens, and cut after each."""
    hold: bool = False
    """Cut while decoding too."""
    renumber: bool = False
    """Rotate kept keys to consecutive positions, so that the model's context is no limit."""
    cache_bits: int | None = None

    def __post_init__(self) -> None:
        if self.chunk is not None:
            require_count("chunk", self.chunk, 1)
        for name in ("hold", "renumber"):
            if not isinstance(value := getattr(self, name), bool):
                raise KvsiftError(f"{name} must be True or False, not {value!r}.")
        if self.cache_bits not in (None, 8, 4):
            raise KvsiftError(
                f"cache_bits can only be 8 or 4, not {self.cache_bits!r}. Leave it out to store "
                "keys and values as the model makes them."
            )
        if self.renumber and self.chunk is None:
            object.__setattr__(self, "chunk", DEFAULT_CHUNK)

    @property
    def asks_to_evict(self) -> bool:
        """Whether an option that works by evicting is set. `cache_bits` is not one."""
        return self.chunk is not None or self.hold or self.renumber

    @property
    def in_use(self) -> list[str]:
        """The names of the options that are set."""
        return [name for name in ("renumber", "chunk", "hold", "cache_bits") if getattr(self, name)]


PLAIN = Mode()


DEFAULT_BUDGET = 512

_BYTES_IN = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SPELLING = re.compile(r"(\d{1,30}(?:\.\d{0,30})?(?:e-\d{1,2})?|\.\d{1,30})\s*([a-z%]*)")


@dataclass(frozen=True)
class Budget:
    """The amount of KV cache that one sequence may keep."""

    unit: Literal["tokens", "fraction", "bytes"]
    amount: Fraction

    @classmethod
    def parse(cls, budget: int | float | str) -> "Budget":
        match = _SPELLING.fullmatch(str(budget).strip().lower())
        if match and (amount := Fraction(match[1])) > 0:
            suffix = match[2]
            if suffix in _BYTES_IN:
                return cls("bytes", amount * _BYTES_IN[suffix])
            if not suffix and match[1].isdigit():
                return cls("tokens", amount)
            fraction = amount / 100 if suffix == "%" else amount
            if suffix in ("", "%") and fraction <= 1:
                return cls("fraction", fraction)
        raise KvsiftError(
            f"The budget {budget!r} is not a positive number of tokens (512), a fraction of the "
            "prompt up to 1 (0.25 or 25%), or a size (256MiB)."
        )

    def __str__(self) -> str:
        if self.unit == "fraction":
            return str(float(self.amount))
        return f"{int(self.amount)}{'B' if self.unit == 'bytes' else ''}"

    def tokens(self, length: int, bytes_per_token: int) -> int:
        """Returns the mean tokens per KV head, for a sequence of `length` tokens."""
        if self.unit == "fraction":
            return int(self.amount * length)
        if self.unit == "bytes":
            return int(self.amount / bytes_per_token)
        return int(self.amount)


def parse_size(name: str, size: int | str) -> int:
    """Returns the bytes of a size such as "512MiB", which must be above 0."""
    with suppress(KvsiftError):
        if (amount := Budget.parse(size)).unit == "bytes":
            return int(amount.amount)
    raise KvsiftError(f"{name} takes a size with its unit, such as 512MiB, not {size!r}.")


def parse_store_limit(name: str, limit: int | str) -> int:
    """Returns the bytes of a store's limit. It may also be an int, and 0 turns the store off."""
    is_count = limit == "0" or (type(limit) is int and limit >= 0)
    return int(limit) if is_count else parse_size(name, limit)
