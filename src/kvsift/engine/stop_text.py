"""Ending an answer at a stop text."""

from collections.abc import Sequence

from kvsift.errors import KvsiftError


def stop_texts(given: str | Sequence[str]) -> list[str]:
    stops = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(stop, str) for stop in stops):
        raise KvsiftError(f"stop must be a text or a list of texts, not {given!r}.")
    return [str(stop) for stop in stops if stop]


class StopText:
    """Holds back what may be the start of a stop, so that no part of one is ever sent."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.is_armed = True
        """If not, a stop is text like any other."""
        self._stops, self._held = stops, ""

    def put(self, piece: str, last: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + piece
        if self.is_armed and (found := [at for s in self._stops if (at := text.find(s)) >= 0]):
            self.stopped = True
            return text[: min(found)]
        starts = range(0 if last else len(text))
        opening = (at for at in starts if any(_opens(text[at:], stop) for stop in self._stops))
        safe = next(opening, len(text))
        self._held = text[safe:]
        return text[:safe]


def _opens(text: str, stop: str) -> bool:
    return text != stop and stop.startswith(text)
