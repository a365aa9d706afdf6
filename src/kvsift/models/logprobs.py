"""A token's log-probability, beside those of the likeliest tokens in its place."""

from typing import NamedTuple

from torch import Tensor


class Logprobs(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


def logprobs_of(logits: Tensor, tokens: Tensor, top: int) -> list[Logprobs]:
    """logits is [rows, vocabulary], and tokens [rows]."""
    chances = logits.float().log_softmax(dim=-1)
    own, (values, ids) = chances.gather(1, tokens[:, None])[:, 0], chances.topk(top)
    return [
        Logprobs(token, logprob, list(zip(*best, strict=True)))
        for token, logprob, *best in zip(
            tokens.tolist(), own.tolist(), ids.tolist(), values.tolist(), strict=True
        )
    ]
