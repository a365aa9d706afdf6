"""Tokenising a long text in pieces, to the ids that it would get whole.

A tokenizer takes a hundred times a text's size. Pieces bound that, and are remembered, so a text
that has only grown, as a chat's history does, costs no more than its new end.
"""

import re
from functools import cache, cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError


def with_markers(tokenizer: Any) -> Any:
    """mistral-common's tokenizer has no chat template, and reads no marker from text."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    return _converted(tokenizer._tokenizer_path)


@cache
def _converted(path: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if path.suffix != ".json":
        raise KvsiftError("Load this tokenizer with mistral_format=False.")
    return convert_tekken_tokenizer(str(path))


PIECE = 2**13  # Characters.
_CONTEXT = 256  # Far more than decides a token.
_REMEMBERED_PIECES = 1024
_SEAMS_TRIED = 8
_SEAM = re.compile(r"(?<=\w)\W")


class Piecewise:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._piece = lru_cache(_REMEMBERED_PIECES)(self._first_piece)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) <= 2 * PIECE:
            return self._whole(text, add_special_tokens)
        before, after = self._frame if add_special_tokens else ([], [])
        ids, start, size = list(before), 0, PIECE
        while start < len(text):
            lead = min(start, _CONTEXT)
            if piece := self._piece(text[start - lead : start + size + 2 * _CONTEXT], lead, size):
                ids += piece[0]
                start, size = start + piece[1], PIECE
            else:
                size += size // 2
        return ids + after

    def _whole(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and after it."""
        plain, framed = self._whole("a"), self._whole("a", True)
        at = framed.index(plain[0])
        return framed[:at], framed[at + len(plain) :]

    def _first_piece(self, text: str, lead: int, size: int) -> tuple[list[int], int] | None:
        """The ids after `lead` characters and up to a seam, and how many characters they cover."""
        is_last = len(text) < lead + size + 2 * _CONTEXT
        if (stop := len(text) if is_last else self._seam(text, lead + size)) is None:
            return None
        return self._whole(text[:stop])[len(self._whole(text[:lead])) :], stop - lead

    def _seam(self, text: str, first: int) -> int | None:
        """The end of a word, which no token spans."""
        for found in islice(_SEAM.finditer(text, first, first + _CONTEXT), _SEAMS_TRIED):
            at = found.start()
            before = self._whole(text[at - _CONTEXT : at])
            if self._whole(text[at - _CONTEXT : at + _CONTEXT])[: len(before)] == before:
                return at
        return None
