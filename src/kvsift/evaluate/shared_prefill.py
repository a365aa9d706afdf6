"""Prefills a prompt once, uncut, so that any number of policies can each cut a fork of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.eviction.scorer import Scorer
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.repeat.repeater import Repeater


class SharedPrefill:
    """Holds uncut prefixes. A prompt is prefilled from the longest one that it begins with."""

    def __init__(
        self, scheduler: Scheduler, scorers: Iterable[Scorer], repeaters: Iterable[Repeater]
    ) -> None:
        """Makes each prefill record all that `scorers` and `repeaters` will need."""
        self._scheduler, self._scorers = scheduler, tuple(scorers)
        specs = [r.selector.capture for r in repeaters if r.selector and r.selector.capture]
        self._capture = CaptureSpec(
            layers=tuple(sorted({layer for spec in specs for layer in spec.layers})),
            losses=any(spec.losses for spec in specs),
            attention=any(spec.attention for spec in specs),
        )
        self.prefixes: list[Request] = []
        self._last_prompt: Request | None = None

    def add_prefix(self, ids: list[int]) -> Activations | None:
        """Prefills a prefix of later prompts, and keeps it. Returns its activations."""
        shorter = self._longest_prefix(ids)
        if shorter and shorter.sequence.length == len(ids):
            return shorter.activations
        if not ids:
            return None
        self.prefixes.append(request := self._prefill_uncut(ids, self._capture))
        if shorter and shorter.activations and request.activations and request.activations.first:
            request.activations = shorter.activations.followed_by(request.activations, ids)
        return request.activations

    def prefill(self, requests: list[Request]) -> Tensor:
        """Gives each request a fork, cut by its policy. Returns [rows, vocabulary] logits."""
        by_prompt: dict[tuple[int, ...], list[Request]] = {}
        for request in requests:
            by_prompt.setdefault(tuple(request.prompt.resolve(None).ids), []).append(request)
        logits: dict[Request, Tensor] = {}
        # The longest prefill takes the most memory, so it runs before the other caches exist.
        for ids in sorted(by_prompt, key=len, reverse=True):
            for request in (batch := by_prompt[ids]):
                request.start = self._uncut(list(ids)).fork()
            logits.update(zip(batch, self._scheduler.prefill(batch), strict=True))
        return torch.stack([logits[request] for request in requests])

    def free(self) -> None:
        self.prefixes, self._last_prompt = [], None

    def _uncut(self, ids: list[int]) -> Any:
        """Returns the uncut sequence of exactly `ids`."""
        if self._last_prompt is None or self._last_prompt.sequence.ids != ids:
            self._last_prompt = self._longest_prefix(ids)  # This also frees the previous prompt.
        if self._last_prompt is None or self._last_prompt.sequence.ids != ids:
            self._last_prompt = self._prefill_uncut(ids, None)
        return self._last_prompt.sequence

    def _prefill_uncut(self, ids: list[int], capture: CaptureSpec | None) -> Request:
        prefix = self._longest_prefix(ids)
        prompt = Prompt(ids, is_partial=True, observers=self._scorers, capture=capture)
        request = Request(prompt, start=prefix and prefix.sequence.fork())
        self._scheduler.prefill([request])
        return request

    def _longest_prefix(self, ids: list[int]) -> Request | None:
        prefixes = [r for r in self.prefixes if ids[: r.sequence.length] == r.sequence.ids]
        return max(prefixes, key=lambda request: request.sequence.length, default=None)
