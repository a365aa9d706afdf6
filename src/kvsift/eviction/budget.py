"""Parses a budget, given in tokens, as a fraction of the prompt, or in bytes."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from kvsift.errors import KvsiftError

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
