"""From prefilled sequences to their answers, and their distance from the full cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.output_stream import ChatStream, OutputStream
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.evaluate.example import Example
from kvsift.integrations.transformers.beams import write_answers
from kvsift.models.generating import stop_tokens
from kvsift.models.prompts import Prompts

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
            "top1": int((own.argmax(dim=-1) == log_chances.argmax(dim=-1)).sum()) / len(own),
        }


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
        self.tokens: Sequence[list[int]]
        if example.choices:
            self._choose(example.choices, prompts)
            return
        params = SamplingParams(max_new_tokens=example.max_new_tokens, num_beams=beams)
        stops = stop_tokens(engine.model, prompts.tokenizer)
        is_a_turn = example.chat and not (example.prefix or example.lead)
        streams = [
            ChatStream(prompts) if is_a_turn else OutputStream(prompts.tokenizer) for _ in sequences
        ]
        requests = [Request(None, params, stops, stream) for stream in streams]
        write_answers(engine, requests, sequences, logits)
        self.tokens = [request.tokens for request in requests]
        self.texts = [stream.text for stream in streams]
        self.reasoning = [stream.reasoning for stream in streams]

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
            logits = torch.cat([logits, self._engine.logits_after(self._prompts[row], tokens[:-1])])
        return logits.float().log_softmax(dim=-1)

    def reference(self, row: int) -> Reference:
        tokens = self.tokens[row][:FIDELITY_TOKENS]
        return Reference(tokens, self.log_chances(row, tokens))
