"""From each token's score to the text that is repeated: the top tau, its windows, and the cap."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate

import regex

from kvsift.gate.recipe import share_of
from kvsift.repeat.pieces import Piece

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
        """How many could be picked."""

    def best(self, scores: Sequence[float], tau: float) -> list[int]:
        """The pieces that hold the top tau of the tokens, best first. Ties go to the earlier."""
        pieces = self._pieces
        worth = {at: max(scores[t] for t in p.tokens) for at, p in enumerate(pieces) if p.tokens}
        order = sorted(worth, key=worth.__getitem__, reverse=True)
        totals = list(accumulate(len(pieces[at].tokens) for at in order))
        return order[: max(1, bisect_right(totals, share_of(self.tokens, tau)))]

    def text(self, picked: Sequence[int]) -> str:
        """The picked pieces and their windows, in the prompt's order. Overlaps merge."""
        parts, previous = [""], None
        for at in self._with_windows(picked):
            text = self._pieces[at].text
            # Parts of two words, or of two numbers, must not read as one.
            if at - 1 != previous and _TWO_LETTERS.match(parts[-1][-1:] + text[:1]):
                parts.append(" ")
            parts.append(text)
            previous = at
        return "".join(parts).strip()

    def positions(self, picked: Sequence[int]) -> list[int]:
        """Where in the prompt that text's tokens stand."""
        return [token for at in self._with_windows(picked) for token in self._pieces[at].tokens]

    def most_that(self, picked: Sequence[int], fits: Callable[[str], bool]) -> Sequence[int]:
        """As many of the best as fit, by their text. A window goes whole or not at all."""
        if fits(self.text(picked)):
            return picked
        fitting, too_many = 0, len(picked)
        while too_many - fitting > 1:
            middle = (fitting + too_many) // 2
            if fits(self.text(picked[:middle])):
                fitting = middle
            else:
                too_many = middle
        return picked[:fitting]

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
