"""Choosing the next token, on the device."""

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from kvsift.engine.sampling_params import SamplingParams

_COLDEST = 1e-20  # Anything lower rounds to 0 in float32 arithmetic.


class Chooser:
    def __init__(self, settings: SamplingParams, rows: int, device: torch.device) -> None:
        self._settings = settings
        self._filters = LogitsProcessorList()
        if settings.top_k is not None:
            self._filters.append(TopKLogitsWarper(settings.top_k))
        if settings.top_p is not None:
            self._filters.append(TopPLogitsWarper(settings.top_p))
        # One each, so that a row draws what it would draw alone.
        seed = settings.seed
        self._generators = [
            None if seed is None else torch.Generator(device).manual_seed(seed % 2**64)
            for _ in range(rows)
        ]

    def __call__(self, logits: Tensor) -> Tensor:
        """[rows, vocabulary] -> [rows, 1]"""
        if not self._settings.samples:
            return logits.argmax(dim=-1, keepdim=True)
        logits = logits.float()
        logits = (logits - logits.amax(-1, True)) / max(self._settings.temperature or 1, _COLDEST)
        chances = self._filters(None, logits).softmax(dim=-1)  # type: ignore[arg-type]
        # An exponential race draws as `multinomial` does, without its wait on the device.
        delays = [torch.empty_like(chances[0]).exponential_(generator=g) for g in self._generators]
        return (chances / torch.stack(delays).clamp_min(_COLDEST)).argmax(dim=-1, keepdim=True)
