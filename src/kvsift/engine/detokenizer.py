"""Tokens to text as they come, in whole characters."""

from collections.abc import Callable
from typing import Any


class Detokenizer:
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object] | None) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._on_text = on_text
        self._ids: list[int] = []
        self._spoken = 0  # How many of `_ids` are already in `text`.

    def put(self, token: int) -> None:
        self._ids.append(token)
        # A replacement mark at the end is part of a character whose other bytes are still to come.
        if (piece := self._unspoken()) and not piece.endswith("\ufffd"):
            self._speak(piece)

    def end(self) -> str:
        if piece := self._unspoken():
            self._speak(piece)
        return self.text

    def _unspoken(self) -> str:
        # The previous piece is decoded along, since a token's spacing depends on what precedes it.
        before, after = (
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for ids in (self._ids[: self._spoken], self._ids)
        )
        return after[len(before) :]

    def _speak(self, piece: str) -> None:
        del self._ids[: self._spoken]
        self._spoken = len(self._ids)
        self.text += piece
        if self._on_text is not None:
            self._on_text(piece)
