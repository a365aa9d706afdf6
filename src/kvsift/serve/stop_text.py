"""Ending an answer at a stop text."""

from collections.abc import Sequence


class StopText:
    """Holds back what may be the start of a stop, so that no part of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops, self._held = stops, ""

    def put(self, piece: str, last: bool) -> str:
        text = self._held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = range(0 if last else len(text))
        opening = (at for at in starts if any(s.startswith(text[at:]) for s in self._stops))
        safe = next(opening, len(text))
        self._held = text[safe:]
        return text[:safe]
