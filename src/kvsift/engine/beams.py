"""Beam search on any engine. It ranks beams as transformers does by default."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.request import Request


class _Beam(NamedTuple):
    score: float
    """The sum of the tokens' log-probabilities, or their mean once the beam has ended."""
    tokens: list[int]
    sequence: Any
    """The engine's sequence, which holds every token but the last."""


@dataclass
class _Search:
    request: Request
    running: list[_Beam]
    ended: list[_Beam] = field(default_factory=list)

    def step(self, logits: Tensor) -> None:
        """Extends the running beams by one token, given their [beams, vocabulary] logits."""
        request, length = self.request, len(self.running[0].tokens) + 1
        width, stops = request.params.num_beams, request.stops
        scores = logits.float().log_softmax(dim=-1)
        if length <= request.params.min_tokens:
            scores[:, list(stops)] = -torch.inf
        scores += scores.new_tensor([beam.score for beam in self.running])[:, None]
        # This many candidates leave `width` beams running, even if every beam picks every stop.
        best = scores.flatten().topk(min(scores.numel(), (1 + len(stops)) * width))
        running: list[_Beam] = []
        candidates = zip(best.values.tolist(), best.indices.tolist(), strict=True)
        for rank, (score, index) in enumerate(candidates):
            row, token = divmod(index, scores.shape[1])
            tokens, sequence = [*self.running[row].tokens, token], self.running[row].sequence
            if token in stops or length >= request.max_tokens:
                if rank < width:
                    # Only the best ended beam needs a cache. The others only decide when to stop.
                    is_best = all(score / length > beam.score for beam in self.ended)
                    fork = sequence.fork() if is_best else None
                    self.ended.append(_Beam(score / length, tokens, fork))
            elif len(running) < width:
                is_taken = any(beam.sequence is sequence for beam in running)
                running.append(_Beam(score, tokens, sequence.fork() if is_taken else sequence))
        self.ended.sort(key=lambda beam: -beam.score)
        self.ended[1:] = [beam._replace(sequence=None) for beam in self.ended[1:width]]
        to_beat = self.ended[-1].score if len(self.ended) == width else -torch.inf
        self.running = running if running and running[0].score / length > to_beat else []


def search_beams(engine: Engine[Any], requests: list[Request], logits: Tensor) -> None:
    """Gives each prefilled request its best beam's tokens and sequence."""
    searches = [_Search(request, [_Beam(0.0, [], request.sequence)]) for request in requests]
    active = searches
    while True:
        sizes = [len(search.running) for search in active]
        for search, rows in zip(active, logits.split(sizes), strict=True):
            search.step(rows)
        if not (active := [search for search in active if search.running]):
            break
        beams = [beam for search in active for beam in search.running]
        logits = engine.feed([beam.sequence for beam in beams], [beam.tokens[-1] for beam in beams])
    for search in searches:
        _, answer, search.request.sequence = search.ended[0]
        for token in answer:
            if not search.request.is_finished:
                search.request.put(token)
