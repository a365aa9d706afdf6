"""From prefilled sequences to their answers, and their distance from the full cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.evaluate.example import Example
from kvsift.integrations.transformers.beams import write_answers
from kvsift.models.generating import stop_tokens
from kvsift.text.output_stream import ChatStream, OutputStream
from kvsift.text.prompts import Prompts

FIDELITY_TOKENS = 64


@dataclass(frozen=True)
class Predictions:
    """What one cache predicts at each step of the full cache's answer."""

    likeliest: Tensor
    """[tokens]: the token that it would write at each step of the whole answer."""
    log_chances: Tensor
    """[tokens, vocabulary], for the first `FIDELITY_TOKENS` steps only, to bound memory."""

    @classmethod
    def of(cls, logits: Tensor) -> "Predictions":
        return cls(logits.argmax(dim=-1), logits[:FIDELITY_TOKENS].float().log_softmax(dim=-1))

    def distance(self, other: "Predictions") -> dict[str, float]:
        """Returns an outcome's measures of how far `other` is from these predictions."""
        gaps = (self.log_chances - other.log_chances).where(self.log_chances > -torch.inf, 0)
        agrees = (self.likeliest == other.likeliest).tolist()
        return {
            "kl": max(0.0, (self.log_chances.exp() * gaps).sum(dim=-1).mean().item()),
            "top1": fmean(agrees[:FIDELITY_TOKENS]),
            "same_next_token": fmean(agrees),
        }


@dataclass(frozen=True)
class Reference:
    """The full cache's answer, and what that cache predicted along it."""

    tokens: list[int]
    predictions: Predictions


class Answers:
    """Each row's answer to one example."""

    def __init__(
        self,
        engine: Engine[Any],
        sequences: list[Any],
        logits: Tensor,
        example: Example,
        prompts: Prompts,
        beams: int,
    ) -> None:
        self._logits = logits  # [rows, vocabulary]
        self._engine, self._prompts = engine, [sequence.fork() for sequence in sequences]
        self.texts: list[str]
        self.reasoning = [""] * len(sequences)
        self.cut_short = [False] * len(sequences)
        """Whether each answer was still going when it reached the limit on its length."""
        self.tokens: Sequence[list[int]]
        if example.choices:
            self._choose(example.choices, prompts)
            return
        params = SamplingParams(
            max_new_tokens=example.max_new_tokens,
            min_tokens=int(example.stops_at_newline),
            num_beams=beams,
        )
        stops = list(stop_tokens(engine.model, prompts.tokenizer))
        if example.stops_at_newline:
            stops.append(prompts.tokenizer.encode("\n", add_special_tokens=False)[-1])
        is_a_turn = example.chat and not (example.prefix or example.lead)
        streams = [
            ChatStream(prompts) if is_a_turn else OutputStream(prompts.tokenizer) for _ in sequences
        ]
        requests = [Request(None, params, stops, stream) for stream in streams]
        write_answers(engine, requests, sequences, logits)
        self.tokens = [request.tokens for request in requests]
        self.cut_short = [request.finish_reason == "length" for request in requests]
        self.texts = [stream.text for stream in streams]
        self.reasoning = [stream.reasoning for stream in streams]

    def _choose(self, choices: Sequence[str], prompts: Prompts) -> None:
        spelled = [prompts.following(" " + choice) for choice in choices]

        def per_character(row: int, at: int) -> float:
            tokens = spelled[at]
            log_chances = self._logits_along(row, tokens).float().log_softmax(dim=-1)
            total = log_chances[range(len(tokens)), tokens].sum().item()
            return total / (1 + len(choices[at]))

        best = [
            max(range(len(choices)), key=lambda at: per_character(row, at))
            for row in range(len(self._logits))
        ]
        self.texts, self.tokens = [choices[at] for at in best], [spelled[at] for at in best]

    def _logits_along(self, row: int, tokens: list[int]) -> Tensor:
        """Returns [tokens, vocabulary]: what a row predicts for each, given those before it."""
        logits = self._logits[row : row + 1]
        if len(tokens) == 1:
            return logits
        return torch.cat([logits, self._engine.logits_after(self._prompts[row], tokens[:-1])])

    def predictions(self, row: int, tokens: list[int]) -> Predictions:
        return Predictions.of(self._logits_along(row, tokens))

    def reference(self, row: int) -> Reference:
        return Reference(self.tokens[row], self.predictions(row, self.tokens[row]))
