"""One answer as it is written: its next token, its text, and where it ends."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.sampler import Chooser
from kvsift.engine.sampling_params import SamplingParams
from kvsift.serve.protocol import Generation

_SMALLEST_TOP_P = 1e-9  # OpenAI's 0 means the likeliest token alone.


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


class Writer:
    def __init__(
        self, asked: Generation, choice: int, tokenizer: Any, ends: list[int], device: torch.device
    ) -> None:
        settings = SamplingParams(
            temperature=asked.temperature,
            top_k=asked.top_k,
            top_p=None if asked.top_p == 1 else max(asked.top_p, _SMALLEST_TOP_P),
            seed=None if asked.seed is None else (asked.seed + choice) % 2**64,
        )
        self.written = 0
        self.finish_reason: str | None = None
        self._asked, self._ends = asked, ends
        self._choose = Chooser(settings, 1, device)
        self._stream, self._stop = Detokenizer(tokenizer, None), StopText(asked.stop)
        self._counts: Counter[int] = Counter()
        self._sent = 0

    def choose(self, logits: Tensor) -> Tensor:
        """[1, vocabulary] -> [1, 1]"""
        asked = self._asked
        changes = {int(token): bias for token, bias in asked.logit_bias.items()}
        if asked.presence_penalty or asked.frequency_penalty:
            for token, count in self._counts.items():
                penalty = asked.presence_penalty + count * asked.frequency_penalty
                changes[token] = changes.get(token, 0) - penalty
        if changes:
            logits = logits.to(torch.float32, copy=True)
            logits[0, list(changes)] += logits.new_tensor(list(changes.values()))
        return self._choose(logits)

    def put(self, token: int, most: int) -> str:
        """Returns the text to send."""
        self.written += 1
        self._counts[token] += 1
        if token in self._ends:
            self.finish_reason = "stop"
        else:
            self._stream.put(token)
            self.finish_reason = "length" if self.written >= most else None
        text = self._stream.end() if self.finish_reason else self._stream.text
        piece = self._stop.put(text[self._sent :], last=self.finish_reason is not None)
        self._sent = len(text)
        if self._stop.stopped:
            self.finish_reason = "stop"
        return piece
