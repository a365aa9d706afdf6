"""From rows that have been read to their answers, and their distance from the full cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.batch import Batch, Follow
from kvsift.engine.detokenizer import Detokenizer
from kvsift.engine.sampling_params import SamplingParams
from kvsift.evaluate.example import Example
from kvsift.models.generating import stop_tokens
from kvsift.models.prompts import Prompts
from kvsift.reader.answering import until_stopped
from kvsift.reader.decode import beam_search, token_by_token

FIDELITY_TOKENS = 64


@dataclass(frozen=True)
class Reference:
    """The start of the full cache's answer."""

    tokens: list[int]
    log_chances: Tensor
    """[tokens, vocabulary]: what the full cache predicted for each."""

    def distance(self, log_chances: Tensor) -> dict[str, float]:
        own = self.log_chances
        gaps = (own - log_chances).where(own > -torch.inf, 0)
        return {
            "kl": max(0.0, (own.exp() * gaps).sum(dim=-1).mean().item()),
            "top1": (own.argmax(dim=-1) == log_chances.argmax(dim=-1)).double().mean().item(),
        }


class Answers:
    """Each row's answer to one example. The batch must stay open while this is used."""

    def __init__(
        self, batch: Batch, logits: Tensor, example: Example, tokenizer: Any, beams: int
    ) -> None:
        self._logits = logits  # [rows, vocabulary]
        self._follow: Follow = batch.follower()
        self.texts: list[str]
        self.tokens: Sequence[list[int]]
        if example.choices:
            self._choose(example.choices, Prompts(tokenizer))
            return
        stops, count = stop_tokens(batch.model, tokenizer), example.max_new_tokens
        if beams > 1:
            steps = beam_search(batch, logits, beams, count, stops)
        else:
            steps = token_by_token(batch, logits, SamplingParams(), count)
        streams = [Detokenizer(tokenizer, None) for _ in logits]
        self.tokens = until_stopped(steps, streams, stops)
        self.texts = [stream.end() for stream in streams]

    def _choose(self, choices: Sequence[str], prompts: Prompts) -> None:
        spelled = [prompts.following(" " + choice) for choice in choices]

        def per_character(row: int, at: int) -> float:
            tokens = spelled[at]
            total = self.log_chances(row, tokens)[range(len(tokens)), tokens].sum().item()
            return total / (1 + len(choices[at]))

        best = [
            max(range(len(choices)), key=lambda at: per_character(row, at))
            for row in range(len(self._logits))
        ]
        self.texts, self.tokens = [choices[at] for at in best], [spelled[at] for at in best]

    def log_chances(self, row: int, tokens: list[int]) -> Tensor:
        """[tokens, vocabulary]: what a row predicts for each, given those before it."""
        logits = self._logits[row : row + 1]
        if len(tokens) > 1:
            logits = torch.cat([logits, self._follow(row, tokens[:-1])])
        return logits.float().log_softmax(dim=-1)

    def reference(self, row: int) -> Reference:
        tokens = self.tokens[row][:FIDELITY_TOKENS]
        return Reference(tokens, self.log_chances(row, tokens))
