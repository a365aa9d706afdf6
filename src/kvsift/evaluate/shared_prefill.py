"""Prefills a prompt once, uncut, so that any number of policies can each cut a fork of it."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.scorer import Scorer
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.repeat.repeater import Repeater


class SharedPrefill:
    """Holds partial prompts. A longer prompt continues the longest one that it begins with."""

    def __init__(
        self, scheduler: Scheduler, scorers: Iterable[Scorer], repeaters: Iterable[Repeater]
    ) -> None:
        """It observes all that these scorers need, and captures all that these selectors do."""
        self._scheduler, self._scorers = scheduler, tuple(scorers)
        specs = [r.selector.capture for r in repeaters if r.selector and r.selector.capture]
        self._capture = CaptureSpec(
            layers=tuple(sorted({layer for spec in specs for layer in spec.layers})),
            losses=any(spec.losses for spec in specs),
            attention=any(spec.attention for spec in specs),
        )
        self._prefixes: list[Request] = []
        self._latest: Request | None = None

    def keep(self, ids: list[int]) -> Activations | None:
        """Prefills a prefix of later prompts, and keeps it. Returns its activations."""
        shorter = self._longest_prefix(ids)
        if shorter and shorter.sequence.length == len(ids):
            return shorter.activations
        if not ids:
            return None
        self._prefixes.append(request := self._prefill(ids, self._capture))
        if shorter and shorter.activations and request.activations and request.activations.first:
            request.activations = shorter.activations.followed_by(request.activations, ids)
        return request.activations

    def activations(self, preview: Prompt | None) -> Activations | None:
        return self.keep(preview.ids) if preview else None

    def fork(self, ids: list[int]) -> Any:
        """Returns a partial sequence of exactly `ids`, to be a request's `start`."""
        if self._latest is None or self._latest.sequence.ids != ids:
            self._latest = self._longest_prefix(ids)  # This also frees the previous prompt.
        if self._latest is None or self._latest.sequence.ids != ids:
            self._latest = self._prefill(ids, None)
        return self._latest.sequence.fork()

    def branch(self) -> Self:
        """Returns a copy that begins with these prefixes, and adds none to this one."""
        twin = copy.copy(self)
        vars(twin).update(_prefixes=list(self._prefixes))
        return twin

    def _prefill(self, ids: list[int], capture: CaptureSpec | None) -> Request:
        prefix = self._longest_prefix(ids)
        prompt = Prompt(ids, is_partial=True, observers=self._scorers, capture=capture)
        request = Request(prompt, start=prefix and prefix.sequence.fork())
        self._scheduler.prefill([request])
        return request

    def _longest_prefix(self, ids: list[int]) -> Request | None:
        prefixes = [r for r in self._prefixes if ids[: r.sequence.length] == r.sequence.ids]
        return max(prefixes, key=lambda request: request.sequence.length, default=None)
