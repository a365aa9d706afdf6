"""Turns tokens' scores into the text that PartRep repeats: the top tau, with their windows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from kvsift.gate.recipe import share_of

_CHARACTER = regex.compile(r"\X")  # A grapheme: a letter with its accents, or a joined emoji.


class Piece(NamedTuple):
    """The shortest run of tokens that decodes to whole characters."""

    text: str
    tokens: range
    """The positions in the prompt. A chat template's marker has none, and is never picked."""


class Splitter:
    """Splits tokens into pieces by decoding them, so it needs no offsets from the tokenizer."""

    def __init__(self, tokenizer: Any, marker_ids: set[int]) -> None:
        self._tokenizer, self._marker_ids = tokenizer, marker_ids
        # This is decoded ahead of each run, since SentencePiece drops a leading space.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self._decode([]))
        self._token_texts: dict[int, str] = {}

    def split(self, ids: list[int], span: range) -> list[Piece]:
        pieces: list[Piece] = []
        first = span.start
        for position in span:
            if ids[position] in self._marker_ids:
                pieces.append(Piece(" ", range(0)))
            else:
                text = self._text(ids[first : position + 1])
                if text.endswith("\ufffd") and position + 1 in span:
                    continue  # The character's other bytes are in the next token.
                pieces.append(Piece(text, range(first, position + 1)))
            first = position + 1
        while pieces and not pieces[-1].text.strip():
            pieces.pop()
        return _whole_characters(pieces)

    def _text(self, run: list[int]) -> str:
        if len(run) > 1:
            return self._decode(run)[self._lead_length :]
        if run[0] not in self._token_texts:
            self._token_texts[run[0]] = self._decode(run)[self._lead_length :]
        return self._token_texts[run[0]]

    def _decode(self, run: list[int]) -> str:
        return self._tokenizer.decode(self._lead + run, clean_up_tokenization_spaces=False)


def _whole_characters(pieces: list[Piece]) -> list[Piece]:
    text = "".join(piece.text for piece in pieces)
    if text.isascii():
        return pieces
    starts = {character.start() for character in _CHARACTER.finditer(text)}
    merged: list[Piece] = []
    offset = 0
    for piece in pieces:
        if offset in starts or not (merged and merged[-1].tokens and piece.tokens):
            merged.append(piece)
        else:
            text, tokens = merged.pop()
            merged.append(Piece(text + piece.text, range(tokens.start, piece.tokens.stop)))
        offset += len(piece.text)
    return merged


# These scripts put no spaces between words, so each of their characters counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u30fc]"
_LETTER = rf"[\w--{_UNSPACED}]"
_INSIDE_A_WORD = r"['\u2019-]|(?<=\d)[.,:](?=\d)"
WORD = regex.compile(rf"(?V1)(?={_UNSPACED})\X|{_LETTER}+(?:(?:{_INSIDE_A_WORD}){_LETTER}+)*")
_TWO_LETTERS = regex.compile(rf"(?V1){_LETTER}{{2}}")


class Picker:
    def __init__(self, pieces: Sequence[Piece], window: str) -> None:
        self._pieces, self._window = pieces, window
        self._edges = [0, *accumulate(len(piece.text) for piece in pieces)]
        self.tokens = sum(len(piece.tokens) for piece in pieces)
        """The number of tokens that could be picked."""

    def best(self, scores: Sequence[float], tau: float) -> list[int]:
        """Returns the pieces with the top `tau` of tokens, best first. Earlier ones win ties."""
        pieces = self._pieces
        order = [index for index, piece in enumerate(pieces) if piece.tokens]
        order.sort(key=lambda index: max(scores[t] for t in pieces[index].tokens), reverse=True)
        totals = list(accumulate(len(pieces[index].tokens) for index in order))
        return order[: max(1, bisect_right(totals, share_of(self.tokens, tau)))]

    def text(self, picked: Sequence[int]) -> str:
        """Returns the text of the picked pieces and their windows, in the prompt's order."""
        parts, previous = [""], None
        for index in self._with_windows(picked):
            text = self._pieces[index].text
            # Parts of two words, or of two numbers, must not read as one.
            if index - 1 != previous and _TWO_LETTERS.match(parts[-1][-1:] + text[:1]):
                parts.append(" ")
            parts.append(text)
            previous = index
        return "".join(parts).strip()

    def positions(self, picked: Sequence[int]) -> list[int]:
        """Returns the prompt positions of the tokens in `text(picked)`."""
        return [t for index in self._with_windows(picked) for t in self._pieces[index].tokens]

    def best_that_fit(self, picked: Sequence[int], fits: Callable[[str], bool]) -> Sequence[int]:
        """Returns the longest prefix of `picked` whose text `fits`. No window is split."""
        if fits(self.text(picked)):
            return picked
        drops = range(len(picked))
        dropped = bisect_left(drops, True, lo=1, key=lambda n: fits(self.text(picked[:-n])))
        return picked[:-dropped]

    def _with_windows(self, picked: Sequence[int]) -> list[int]:
        return sorted({near for piece in picked for near in self._window_of(piece)})

    @cached_property
    def _words(self) -> tuple[list[int], list[int]]:
        spans = [word.span() for word in WORD.finditer("".join(p.text for p in self._pieces))]
        return [start for start, _ in spans], [stop for _, stop in spans]

    def _window_of(self, piece: int) -> range:
        if self._window == "none":
            return range(piece, piece + 1)
        (starts, stops), (start, stop) = self._words, self._edges[piece : piece + 2]
        reach = int(self._window == "neighbours")
        first = max(0, bisect_right(stops, start) - reach)
        last = min(len(starts), bisect_left(starts, stop) + reach) - 1
        if first <= last:
            start, stop = min(start, starts[first]), max(stop, stops[last])
        return range(bisect_right(self._edges, start) - 1, bisect_left(self._edges, stop))
