"""Choosing the next token of every row at once, on the device."""

import random
from collections import Counter
from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvsift.cache.transfer import to_device
from kvsift.engine.sampling_params import SamplingParams
from kvsift.models.capture import Logprobs, logprobs_of

_COLDEST = 1e-20  # Anything lower rounds to 0 in float32 arithmetic.
_FIRST_RANKED = 320  # A CPU sorts only so many, unless `top_p` reaches past them.


class Constraint(Protocol):
    @property
    def is_done(self) -> bool: ...

    def allowed(self) -> NDArray[np.bool_] | None:
        """[vocabulary], or None where any token may come."""

    def put(self, token: int) -> None: ...


class SamplerState:
    """One row's parameters, its own random numbers, and the tokens that it has written."""

    def __init__(self, params: SamplingParams, stops: Collection[int] = ()) -> None:
        self.params, self._stops = params, stops
        self.counts: Counter[int] = Counter()
        self.constraint: Constraint | None = None
        self.seen: set[int] = set()
        """Under `repetition_penalty`: the tokens of the prompt and of the answer."""
        self.logprobs: Logprobs | None = None
        """If asked for, the latest token's."""
        self._draws = None if params.seed is None else random.Random(params.seed)

    @property
    def needs_its_last_token(self) -> bool:
        """Whether the host must have read it before the next is chosen."""
        params = self.params
        early = self.counts.total() < params.min_tokens
        return bool(params.has_penalties or params.logprobs is not None or self.constraint or early)

    @property
    def is_done(self) -> bool:
        return self.constraint is not None and self.constraint.is_done

    def put(self, token: int) -> None:
        self.counts[token] += 1
        self.seen.add(token)
        if self.constraint is not None:
            self.constraint.put(token)

    def uniform(self) -> float:
        """With a seed, a row draws what it would draw alone. With none, torch's seed decides."""
        if self._draws is None:
            self._draws = random.Random(torch.randint(2**62, (1,), device="cpu").numpy().item())
        return self._draws.random()

    def logit_changes(self) -> dict[int, float]:
        params, changes = self.params, dict(self.params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self.counts.items():
                penalty = params.presence_penalty + count * params.frequency_penalty
                changes[token] = changes.get(token, 0) - penalty
        if self.counts.total() < params.min_tokens:
            changes |= dict.fromkeys(self._stops, -torch.inf)
        return changes


def sample(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    """[rows, vocabulary] -> [rows]"""
    shaped = _constrained(_with_changes(_with_repetition_penalty(logits, rows), rows), rows)
    drawing = [at for at, row in enumerate(rows) if row.params.samples]
    if len(drawing) == len(rows):
        tokens = _draw(shaped, rows)
    else:
        tokens = shaped.argmax(dim=-1)
        if drawing:
            among = to_device(drawing, logits.device)
            tokens.index_copy_(0, among, _draw(shaped[among], [rows[at] for at in drawing]))
    _note_logprobs(logits, tokens, rows)
    return tokens


def _note_logprobs(logits: Tensor, tokens: Tensor, rows: list[SamplerState]) -> None:
    """The model's own, before any penalty, temperature or constraint."""
    counts = {at: n for at, row in enumerate(rows) if (n := row.params.logprobs) is not None}
    if counts:
        among = to_device(list(counts), logits.device)
        found = logprobs_of(logits[among], tokens[among], max(counts.values()))
        for (at, count), own in zip(counts.items(), found, strict=True):
            rows[at].logprobs = own._replace(top=own.top[:count])


def _with_repetition_penalty(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    penalised = [
        (at * logits.shape[1] + np.fromiter(row.seen, np.int64), row.params.repetition_penalty)
        for at, row in enumerate(rows)
        if row.params.repetition_penalty != 1
    ]
    if not penalised:
        return logits
    places, amounts = zip(*penalised, strict=True)
    where, flat = to_device(np.concatenate(places), logits.device), logits.float().flatten()
    by = to_device(np.repeat(amounts, list(map(len, places))), logits.device, torch.float32)
    own = flat[where]
    return flat.index_copy(0, where, (own * by).where(own < 0, own / by)).view(logits.shape)


def _with_changes(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    width = logits.shape[1]
    changes = {
        at * width + token: change
        for at, row in enumerate(rows)
        for token, change in row.logit_changes().items()
    }
    if not changes:
        return logits
    where = to_device(list(changes), logits.device)
    amounts = to_device(list(changes.values()), logits.device, torch.float32)
    return logits.float().flatten().index_add(0, where, amounts).view(-1, width)


def _constrained(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    masks = [row.constraint.allowed() if row.constraint else None for row in rows]
    if all(mask is None for mask in masks):
        return logits
    anything = np.ones(logits.shape[1], dtype=np.bool_)
    allowed = np.stack([anything if mask is None else mask for mask in masks])
    return logits.where(to_device(allowed, logits.device, torch.bool), -torch.inf)


def _draw(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    settings = [
        [max(own.temperature or 1, _COLDEST), own.top_k or 0, own.top_p or 1, own.min_p, draw]
        for own, draw in ((row.params, row.uniform()) for row in rows)
    ]
    temperature, top_k, top_p, min_p, draw = to_device(
        settings, logits.device, torch.float32
    ).split(1, dim=1)
    logits = logits.float()
    chances = (logits - logits.amax(-1, True)).div_(temperature).softmax(dim=-1)
    least = min_p * chances.amax(-1, True)
    if any(row.params.top_k or row.params.top_p for row in rows):
        least = least.maximum(_last_that_stays(chances, top_k, top_p, rows))
    stays = (chances >= least) & (chances > 0)
    # A parallel sum can rise by rounding at a token that has no chance.
    below = chances.mul_(stays).cumsum(dim=-1).mul_(stays)
    target = (draw * below.amax(-1, True)).clamp_(min=torch.finfo(torch.float32).tiny)
    return (below >= target).view(torch.uint8).argmax(dim=-1)


def _last_that_stays(
    chances: Tensor, top_k: Tensor, top_p: Tensor, rows: list[SamplerState]
) -> Tensor:
    """[rows, 1]: the least chance within `top_k`, and then within `top_p` of what that leaves."""
    vocabulary, count = chances.shape[1], max(row.params.top_k or 0 for row in rows)
    by_share_alone = any(row.params.top_p and not row.params.top_k for row in rows)
    if by_share_alone:
        count = max(count, _FIRST_RANKED if chances.is_cpu else vocabulary)
    while True:
        ranked = chances.topk(min(count, vocabulary)).values
        places = torch.arange(ranked.shape[1], device=chances.device)
        ranked = ranked.where((places < top_k) | (top_k == 0), 0)
        sums = ranked.cumsum(dim=-1)
        share = top_p * sums[:, -1:].where(top_k > 0, 1)
        is_free = (top_k == 0) & (top_p == 1)
        if not by_share_alone or count >= vocabulary or (is_free | (sums[:, -1:] >= share)).all():
            break
        count *= 16
    stays = ((sums - ranked < share) | (top_p == 1)) & (ranked > 0)
    return ranked.where(stays, 1).amin(-1, True).where(~is_free, 0)
