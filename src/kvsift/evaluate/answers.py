"""Decodes prefilled requests, and measures how far their predictions are from the full cache's."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from kvsift.engine.model import Model
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.scheduler import Scheduler
from kvsift.evaluate.example import Example
from kvsift.text.output_stream import ChatStream, OutputStream
from kvsift.text.prompts import Prompts

FIDELITY_TOKENS = 64


@dataclass(frozen=True)
class Predictions:
    """What one cache predicts at each step of the full cache's answer."""

    top_tokens: Tensor
    """[tokens]: the most likely token at each step of the whole answer."""
    logprobs: Tensor
    """[tokens, vocabulary], for the first `FIDELITY_TOKENS` steps only, to bound memory."""

    @classmethod
    def of(cls, logits: Tensor) -> "Predictions":
        return cls(logits.argmax(dim=-1), logits[:FIDELITY_TOKENS].float().log_softmax(dim=-1))

    def distance(self, other: "Predictions") -> dict[str, float]:
        """Returns an outcome's measures of how far `other` is from these predictions."""
        gaps = (self.logprobs - other.logprobs).where(self.logprobs > -torch.inf, 0)
        agrees = (self.top_tokens == other.top_tokens).tolist()
        return {
            "kl": max(0.0, (self.logprobs.exp() * gaps).sum(dim=-1).mean().item()),
            "top1": fmean(agrees[:FIDELITY_TOKENS]),
            "same_next_token": fmean(agrees),
        }


def answer_options(
    example: Example, model: Model, beams: int
) -> tuple[SamplingParams, list[int], OutputStream]:
    """Returns the sampling parameters, stop tokens and stream of one answer to the example."""
    prompts, stops = model.prompts, model.stop_tokens
    params = SamplingParams(
        max_new_tokens=example.max_new_tokens,
        min_tokens=int(example.stops_at_newline),
        num_beams=beams,
    )
    if example.stops_at_newline:
        stops.append(prompts.tokenizer.encode("\n", add_special_tokens=False)[-1])
    is_chat_turn = example.chat and not (example.prefix or example.lead)
    return params, stops, ChatStream(prompts) if is_chat_turn else OutputStream(prompts.tokenizer)


class Answers:
    """Decodes or chooses each prefilled request's answer to one example."""

    def __init__(
        self,
        scheduler: Scheduler,
        requests: list[Request],
        logits: Tensor,
        example: Example,
        prompts: Prompts,
    ) -> None:
        self._logits, self._engine = logits, scheduler.engine  # logits is [rows, vocabulary].
        self._sequences = [request.sequence.fork() for request in requests]  # Prompts only.
        self.texts: list[str]
        self.reasoning = [""] * len(requests)
        self.cut_short = [False] * len(requests)
        """Whether each answer was still going when it reached the limit on its length."""
        self.tokens: Sequence[list[int]]
        if example.choices:
            self._choose(example.choices, prompts)
            return
        scheduler.begin(requests, logits)
        scheduler.run()
        streams = [request.stream for request in requests if request.stream]
        self.tokens = [request.tokens for request in requests]
        self.cut_short = [request.finish_reason == "length" for request in requests]
        self.texts = [stream.text for stream in streams]
        self.reasoning = [stream.reasoning for stream in streams]

    def _choose(self, choices: Sequence[str], prompts: Prompts) -> None:
        choice_ids = [prompts.encode_within(" " + choice) for choice in choices]

        def logprob_per_character(row: int, index: int) -> float:
            tokens = choice_ids[index]
            logprobs = self._logits_along(row, tokens).float().log_softmax(dim=-1)
            total = logprobs[range(len(tokens)), tokens].sum().item()
            return total / (1 + len(choices[index]))

        best = [
            max(range(len(choices)), key=lambda index: logprob_per_character(row, index))
            for row in range(len(self._logits))
        ]
        self.texts, self.tokens = [choices[n] for n in best], [choice_ids[n] for n in best]

    def _logits_along(self, row: int, tokens: list[int]) -> Tensor:
        """Returns a row's [tokens, vocabulary] logits for each token, given those before it."""
        logits = self._logits[row : row + 1]
        if len(tokens) == 1:
            return logits
        return torch.cat([logits, self._engine.logits_after(self._sequences[row], tokens[:-1])])

    def predictions(self, row: int, tokens: list[int]) -> Predictions:
        return Predictions.of(self._logits_along(row, tokens))
