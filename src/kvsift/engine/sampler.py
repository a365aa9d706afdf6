"""Choosing the next token of every row at once, on the device."""

from collections import Counter, defaultdict

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from kvsift.cache.transfer import to_device
from kvsift.engine.sampling_params import SamplingParams

_COLDEST = 1e-20  # Anything lower rounds to 0 in float32 arithmetic.


class SamplerState:
    """One row's parameters, its own random numbers, and the tokens that it has written."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.counts: Counter[int] = Counter()
        self._generator: torch.Generator | None = None

    def generator(self, device: torch.device) -> torch.Generator | None:
        """With a seed, a row draws what it would draw alone."""
        if self._generator is None and self.params.seed is not None:
            self._generator = torch.Generator(device).manual_seed(self.params.seed % 2**64)
        return self._generator

    def logit_changes(self) -> dict[int, float]:
        params, changes = self.params, dict(self.params.logit_bias)
        for token, count in self.counts.items() if params.has_penalties else ():
            penalty = params.presence_penalty + count * params.frequency_penalty
            changes[token] = changes.get(token, 0) - penalty
        return changes


def sample(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    """[rows, vocabulary] -> [rows]"""
    logits = _with_changes(logits, rows)
    alike: dict[object, list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        if (params := row.params).samples:
            alike[params.temperature, params.top_k, params.top_p].append(at)
    if [len(group) for group in alike.values()] == [len(rows)]:
        return _draw(logits, rows)
    tokens = logits.argmax(dim=-1)
    for group in alike.values():
        among = to_device(group, logits.device)
        tokens.index_copy_(0, among, _draw(logits[among], [rows[at] for at in group]))
    return tokens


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


def _draw(logits: Tensor, rows: list[SamplerState]) -> Tensor:
    """The rows have the same temperature and filters."""
    params, logits = rows[0].params, logits.float()
    logits = (logits - logits.amax(-1, True)) / max(params.temperature or 1, _COLDEST)
    if params.top_k is not None:
        logits = TopKLogitsWarper(params.top_k)(None, logits)
    if params.top_p is not None:
        logits = TopPLogitsWarper(params.top_p)(None, logits)
    # An exponential race draws as `multinomial` does, without its wait for the device.
    delays = torch.empty_like(logits)
    generators = [row.generator(logits.device) for row in rows]
    if any(generators):
        for own, generator in zip(delays, generators, strict=True):
            own.exponential_(generator=generator)
    else:
        delays.exponential_()
    return (logits.softmax(dim=-1) / delays.clamp_(min=_COLDEST)).argmax(dim=-1)
