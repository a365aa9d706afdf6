"""Tokenizer helpers: encodes long texts in pieces, and converts Mistral's tokenizer."""

import re
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError

PIECE = 2**13  # A piece has about this many characters.
_CONTEXT = 256  # No token depends on text this many characters away.
_CACHED_PIECES = 1024
_BOUNDARIES_TRIED = 8
_WORD_END = re.compile(r"(?<=\w)\W")


def token_text(tokenizer: Any, before: list[int], token: int) -> str:
    """Decodes a token after others, since SentencePiece drops a first token's space."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return decode([*before, token]).removeprefix(decode(before))


def convert_mistral_tokenizer(tokenizer: Any) -> Any:
    """Converts a mistral-common tokenizer, which has no chat template and parses no markers."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    return _convert_tekken(tokenizer._tokenizer_path)


@cache
def _convert_tekken(path: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if path.suffix != ".json":
        raise KvsiftError("Load this tokenizer with mistral_format=False.")
    return convert_tekken_tokenizer(str(path))


class Piecewise:
    """Encodes a long text in pieces, to the same ids that encoding it whole would give.

    A tokenizer needs memory of a hundred times the text's size, and pieces bound that. They are
    also cached, so a text that has grown, such as a chat's history, costs only its new end.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cached_piece = lru_cache(_CACHED_PIECES)(self._encode_piece)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) <= 2 * PIECE:
            return self._encode(text, add_special_tokens)
        before, after = self._special_tokens if add_special_tokens else ([], [])
        if before and self._encode(text[:_CONTEXT], True) == self._encode(text[:_CONTEXT]):
            before = []  # A GGUF file's tokenizer adds no second BOS token.
        ids, start, size = list(before), 0, PIECE
        while start < len(text):
            overlap = min(start, _CONTEXT)
            window = text[start - overlap : start + size + 2 * _CONTEXT]
            if piece := self._cached_piece(window, overlap, size):
                ids += piece[0]
                start, size = start + piece[1], PIECE
            else:
                size += size // 2
        return ids + after

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer adds before a text and after it."""
        plain, wrapped = self._encode("a"), self._encode("a", True)
        index = wrapped.index(plain[0])
        return wrapped[:index], wrapped[index + len(plain) :]

    def _encode_piece(self, text: str, overlap: int, size: int) -> tuple[list[int], int] | None:
        """Encodes about `size` characters after `overlap`. Returns (ids, characters covered)."""
        is_last = len(text) < overlap + size + 2 * _CONTEXT
        if (stop := len(text) if is_last else self._boundary(text, overlap + size)) is None:
            return None
        return self._encode(text[:stop])[len(self._encode(text[:overlap])) :], stop - overlap

    def _boundary(self, text: str, first: int) -> int | None:
        """Returns a word's end at or soon after `first` that no token spans, or None."""
        for match in islice(_WORD_END.finditer(text, first, first + _CONTEXT), _BOUNDARIES_TRIED):
            index = match.start()
            before = self._encode(text[index - _CONTEXT : index])
            if self._encode(text[index - _CONTEXT : index + _CONTEXT])[: len(before)] == before:
                return index
        return None
