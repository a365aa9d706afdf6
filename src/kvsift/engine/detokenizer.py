"""Tokens to text as they come, in whole characters."""

from collections.abc import Sequence
from typing import Any

_LEAD_TOKENS = 4


class Detokenizer:
    def __init__(self, tokenizer: Any, follows: Sequence[int] = ()) -> None:
        """If the text `follows` a prompt, its first token keeps any space that it begins with."""
        self._tokenizer = tokenizer
        self._ids = list(follows[-_LEAD_TOKENS:])
        self._given = len(self._ids)  # How many of `_ids` have been returned as text.

    def put(self, token: int) -> str:
        self._ids.append(token)
        # A replacement mark at the end is part of a character whose other bytes are still to come.
        piece = self._new_text()
        return "" if piece.endswith("\ufffd") else self._take(piece)

    def flush(self) -> str:
        return self._take(self._new_text())

    def _new_text(self) -> str:
        # The previous piece is decoded along, since a token's spacing depends on what precedes it.
        before, after = (
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for ids in (self._ids[: self._given], self._ids)
        )
        return after[len(before) :]

    def _take(self, piece: str) -> str:
        if piece:
            del self._ids[: self._given]
            self._given = len(self._ids)
        return piece
