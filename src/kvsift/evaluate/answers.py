"""Sets up answers, scores multiple choices, and compares two caches' predictions."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.engine.engine import Engine
from kvsift.engine.model import Model
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import SamplingParams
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

    def distance(self, other: "Predictions") -> dict[str, float]:
        """Returns the KL divergence and top-token agreement of `other` with these predictions."""
        gaps = (self.logprobs - other.logprobs).where(self.logprobs > -torch.inf, 0)
        agrees = (self.top_tokens == other.top_tokens).tolist()
        return {
            "kl": max(0.0, (self.logprobs.exp() * gaps).sum(dim=-1).mean().item()),
            "top1": fmean(agrees[:FIDELITY_TOKENS]),
            "same_next_token": fmean(agrees),
        }


class Chosen(NamedTuple):
    """An answer, whether it was generated or picked from choices."""

    text: str
    tokens: list[int]
    logprob: float | None = None
    """The log-probability of the right choice, given that the answer is one of the choices."""


def answer_options(
    example: Example, model: Model, beams: int
) -> tuple[SamplingParams, list[int], OutputStream]:
    """Returns the sampling parameters, stop tokens and stream of one answer to the example."""
    prompts, stops = example.prompts(model.prompts), model.stop_tokens
    params = SamplingParams(
        max_new_tokens=example.max_new_tokens,
        min_tokens=int(example.stops_at_newline),
        num_beams=beams,
    )
    if example.stops_at_newline:
        stops.append(prompts.tokenizer.encode("\n", add_special_tokens=False)[-1])
    if example.logged_request:
        return params, stops, ChatStream(prompts, start=prompts.turn_start(example.messages))
    is_chat_turn = example.chat and not (example.prefix or example.lead)
    return params, stops, ChatStream(prompts) if is_chat_turn else OutputStream(prompts.tokenizer)


def shown_answer(stream: OutputStream) -> str:
    """Returns an answer's text, with a line for each of its tool calls."""
    calls = (f"{call.name}({call.arguments})" for call in stream.calls)
    return "\n".join(filter(None, [stream.text, *calls]))


class Predictor:
    """Scores any answer to a prefilled request, from a fork of its prompt's cache."""

    def __init__(self, engine: Engine[Any], request: Request, logits: Tensor) -> None:
        self._engine, self._prompt = engine, request.sequence.fork()
        self._first_logits = logits[None]  # [1, vocabulary]

    def choose(self, example: Example, prompts: Prompts) -> Chosen:
        """Returns the example's choice that is likeliest per character."""
        choice_ids = {choice: prompts.encode_within(" " + choice) for choice in example.choices}
        logprobs = {choice: self._logprob_of(tokens) for choice, tokens in choice_ids.items()}
        best = max(logprobs, key=lambda choice: logprobs[choice] / (1 + len(choice)))
        total = torch.tensor(list(logprobs.values()), dtype=torch.float64).logsumexp(0).item()
        return Chosen(best, choice_ids[best], logprobs[example.answers[0]] - total)

    def _logprob_of(self, tokens: list[int]) -> float:
        logprobs = self._logits_along(tokens).float().log_softmax(dim=-1)
        return logprobs[range(len(tokens)), tokens].sum().item()

    def predictions(self, tokens: list[int]) -> Predictions:
        logits = self._logits_along(tokens)
        logprobs = logits[:FIDELITY_TOKENS].float().log_softmax(dim=-1)
        return Predictions(logits.argmax(dim=-1), logprobs)

    def _logits_along(self, tokens: list[int]) -> Tensor:
        """Returns the [tokens, vocabulary] logits for each token, given those before it."""
        if len(tokens) == 1:
            return self._first_logits
        return torch.cat([self._first_logits, self._engine.logits_after(self._prompt, tokens[:-1])])
