"""Samples the next token for every row of a batch at once, on the device."""

import copy
import dataclasses
import random
from collections import Counter, deque
from collections.abc import Collection
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvsift.cache.transfer import to_device
from kvsift.engine.sampling_params import SamplingParams
from kvsift.models.capture import Logprobs, logprobs_of

_MIN_TEMPERATURE = 1e-20  # Anything lower rounds to 0 in float32 arithmetic.
_FIRST_RANKED = 320  # On a CPU only this many tokens are sorted, unless `top_p` needs more.


Mask = NDArray[np.bool_] | None


class Constraint(Protocol):
    @property
    def is_done(self) -> bool: ...

    def allowed(self) -> Mask:
        """Returns a [vocabulary] mask of the tokens that may come next, or None if all may."""

    def put(self, token: int) -> None: ...


class _Recorded:
    """A constraint that repeats the masks which another one gave."""

    is_done = False

    def __init__(self, masks: deque[Mask]) -> None:
        self._masks = masks

    def allowed(self) -> Mask:
        return self._masks.popleft()

    def put(self, token: int) -> None:
        pass


class SamplerState:
    """One row's sampling parameters, random generator and generated tokens."""

    def __init__(self, params: SamplingParams, stops: Collection[int] = ()) -> None:
        self.params, self._stops = params, stops
        self.counts: Counter[int] = Counter()
        self.constraint: Constraint | None = None
        self.seen_tokens: set[int] = set()
        """The tokens of the prompt and the answer, which `repetition_penalty` applies to."""
        self.logprobs: Logprobs | None = None
        """The latest token's log-probabilities, if `params.logprobs` is set."""
        self.allowed_tokens: deque[Mask] | None = None
        """If set, it gets each step's constraint, for a `follower`."""
        self._random = None if params.seed is None else random.Random(params.seed)

    @property
    def needs_last_token(self) -> bool:
        """Whether the host must read this row's last token before its next is sampled."""
        params = self.params
        if params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1:
            return True
        early = self.counts.total() < params.min_tokens
        return bool(params.logprobs is not None or self.constraint or early)

    @property
    def is_done(self) -> bool:
        return self.constraint is not None and self.constraint.is_done

    def put(self, token: int) -> None:
        self.counts[token] += 1
        self.seen_tokens.add(token)
        if self.constraint is not None:
            self.constraint.put(token)

    def allowed(self) -> Mask:
        mask = self.constraint.allowed() if self.constraint else None
        if self.allowed_tokens is not None:
            self.allowed_tokens.append(mask)
        return mask

    def uniform(self) -> float:
        """Returns a random number in [0, 1)."""
        return self._generator().random()

    def guesser(self) -> "SamplerState":
        """Returns a copy that will draw the same random numbers. A constraint cannot be copied."""
        guesser = copy.copy(self)
        guesser.params = dataclasses.replace(self.params, logprobs=None)
        guesser.counts, guesser.constraint, guesser.allowed_tokens = self.counts.copy(), None, None
        guesser.seen_tokens = self.seen_tokens.copy()
        if self.params.samples:
            vars(guesser).update(_random=copy.copy(self._generator()))
        return guesser

    def follower(self) -> "SamplerState":
        """Returns a copy that samples each later step as this one did, once this one has."""
        follower = self.guesser()
        if self.constraint is not None:
            self.allowed_tokens = deque()
            follower.constraint = _Recorded(self.allowed_tokens)
        return follower

    def _generator(self) -> random.Random:
        if self._random is None:  # A row with no seed is seeded from torch.
            self._random = random.Random(torch.randint(2**62, (1,), device="cpu").numpy().item())
        return self._random

    def logit_offsets(self) -> dict[int, float]:
        params, offsets = self.params, dict(self.params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self.counts.items():
                penalty = params.presence_penalty + count * params.frequency_penalty
                offsets[token] = offsets.get(token, 0) - penalty
        if self.counts.total() < params.min_tokens:
            offsets |= dict.fromkeys(self._stops, -torch.inf)
        return offsets


def sample(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    """Returns the [rows] tokens chosen from [rows, vocabulary] logits."""
    adjusted = _constrained(_with_offsets(_with_repetition_penalty(logits, rows), rows), rows)
    sampling = {index: row for index, row in enumerate(rows) if row.params.samples}
    if len(sampling) == len(rows):
        tokens = _draw(adjusted, rows)
    else:
        tokens = _likeliest(adjusted)
        if sampling:
            indices = to_device(list(sampling), logits.device)
            tokens.index_copy_(0, indices, _draw(adjusted[indices], list(sampling.values())))
    _record_logprobs(logits, tokens, rows)
    return tokens


def _likeliest(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # numpy is ten times as fast here.
        return torch.from_numpy(logits.numpy().argmax(axis=-1))
    return logits.argmax(dim=-1)


def _record_logprobs(logits: Tensor, tokens: Tensor, rows: list[SamplerState]) -> None:
    """Records the model's raw log-probabilities, before any penalty, temperature or constraint."""
    counts = {index: n for index, row in enumerate(rows) if (n := row.params.logprobs) is not None}
    if counts:
        indices = to_device(list(counts), logits.device)
        results = logprobs_of(logits[indices], tokens[indices], max(counts.values()))
        for (index, count), logprobs in zip(counts.items(), results, strict=True):
            rows[index].logprobs = logprobs._replace(top=logprobs.top[:count])


def _with_repetition_penalty(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    penalised = {index: row for index, row in enumerate(rows) if row.params.repetition_penalty != 1}
    if not penalised:
        return logits
    width, flat = logits.shape[1], logits.float().flatten()
    seen = [n * width + np.fromiter(row.seen_tokens, np.int64) for n, row in penalised.items()]
    amounts = [row.params.repetition_penalty for row in penalised.values()]
    indices = to_device(np.concatenate(seen), logits.device)
    penalty = to_device(np.repeat(amounts, list(map(len, seen))), logits.device, torch.float32)
    values = flat[indices]
    values = (values * penalty).where(values < 0, values / penalty)
    return flat.index_copy(0, indices, values).view(-1, width)


def _with_offsets(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    width = logits.shape[1]
    offsets = {
        index * width + token: offset
        for index, row in enumerate(rows)
        for token, offset in row.logit_offsets().items()
    }
    if not offsets:
        return logits
    indices = to_device(list(offsets), logits.device)
    amounts = to_device(list(offsets.values()), logits.device, torch.float32)
    return logits.float().flatten().index_add(0, indices, amounts).view(-1, width)


def _constrained(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    masks = [row.allowed() for row in rows]
    if all(mask is None for mask in masks):
        return logits
    anything = np.ones(logits.shape[1], dtype=np.bool_)
    allowed = np.stack([anything if mask is None else mask for mask in masks])
    return logits.where(to_device(allowed, logits.device, torch.bool), -torch.inf)


def _draw(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    settings = [
        [max(p.temperature or 1, _MIN_TEMPERATURE), p.top_k or 0, p.top_p or 1, p.min_p, draw]
        for p, draw in ((row.params, row.uniform()) for row in rows)
    ]
    columns = to_device(settings, logits.device, torch.float32).split(1, dim=1)
    temperature, top_k, top_p, min_p, draw = columns
    logits = logits.float()
    probs = (logits - logits.amax(-1, True)).div_(temperature).softmax(dim=-1)
    threshold = min_p * probs.amax(-1, True)
    if any(row.params.top_k or row.params.top_p for row in rows):
        threshold = threshold.maximum(_top_k_p_threshold(probs, top_k, top_p, rows))
    is_kept = (probs >= threshold) & (probs > 0)
    # The sum is masked too, since rounding in a parallel cumsum can raise it at a dropped token.
    cumulative = probs.mul_(is_kept).cumsum(dim=-1).mul_(is_kept)
    target = (draw * cumulative.amax(-1, True)).clamp_(min=torch.finfo(torch.float32).tiny)
    return (cumulative >= target).view(torch.uint8).argmax(dim=-1)


def _top_k_p_threshold(
    probs: Tensor, top_k: Tensor, top_p: Tensor, rows: list[SamplerState]
) -> Tensor:
    """Returns the [rows, 1] lowest probability that survives `top_k` and then `top_p`."""
    vocabulary, count = probs.shape[1], max(row.params.top_k or 0 for row in rows)
    has_top_p_only = any(row.params.top_p and not row.params.top_k for row in rows)
    if has_top_p_only:
        count = max(count, _FIRST_RANKED if probs.is_cpu else vocabulary)
    while True:
        ranked = probs.topk(min(count, vocabulary)).values
        ranks = torch.arange(ranked.shape[1], device=probs.device)
        ranked = ranked.where((ranks < top_k) | (top_k == 0), 0)
        sums = ranked.cumsum(dim=-1)
        mass = top_p * sums[:, -1:].where(top_k > 0, 1)
        is_unfiltered = (top_k == 0) & (top_p == 1)
        may_need_more = has_top_p_only and count < vocabulary
        if not may_need_more or (is_unfiltered | (sums[:, -1:] >= mass)).all():
            break
        count *= 16
    is_kept = ((sums - ranked < mass) | (top_p == 1)) & (ranked > 0)
    return ranked.where(is_kept, 1).amin(-1, True).where(~is_unfiltered, 0)
