"""Checks an answer against the full cache as it is written, to report on it or to make it exact.

Both sample each token from the full cache's logits, with the request's own penalties, constraint
and random numbers. So a seeded answer is compared with the very answer that the full cache gives.
"""

import math
import time
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from kvsift.engine.engine import Engine, Extended
from kvsift.engine.request import Request
from kvsift.engine.sampler import SamplerState, sample
from kvsift.engine.sampling_params import SamplingParams
from kvsift.engine.verifier import MOST_VERIFIED, Check
from kvsift.text.tokenizer import token_text

LONGEST_DRAFT = 15
"""With the token before them, this many fill the 16 rows that the CPU's kernels take."""
LEAST_CONFIDENCE = 0.6
"""A draft ends once the chance that all of it stands is below this."""
REPAIRS_BETWEEN_SELECTIONS = 6
"""On a CPU, selecting again takes as long as a dozen decode steps, and so must be rare."""
TOKENS_BETWEEN_SELECTIONS = 256
"""This bounds the small cache, however long the answer."""


class Checker(ABC):
    _selects = False
    """Whether it selects the small cache's tokens again, for which the verifier keeps queries."""

    def __init__(self, engine: Engine[Any], request: Request, prefill: Extended) -> None:
        """Takes a prefill of the request's prompt that has a verifier. Others may share it."""
        assert prefill.verifier is not None
        self._engine, self._request = engine, request
        self._verifier = prefill.verifier.fork(self._selects)
        self._first_logits = prefill.output.logits[:, -1]
        self._prompt_tokens, self._passes, self._seconds = self._verifier.length, 0, 0.0

    @abstractmethod
    def begin(self) -> None:
        """Prepares to check. Call it just before the request's first token is sampled."""

    @abstractmethod
    def result(self) -> Check: ...

    @property
    @abstractmethod
    def is_due(self) -> bool: ...

    @abstractmethod
    def _check(self) -> None: ...

    def run(self) -> None:
        started = time.perf_counter()
        with self._engine.running():
            self._check()
        self._seconds += time.perf_counter() - started

    def _result(self, **fields: Any) -> Check:
        return Check(passes=self._passes, seconds=self._seconds, **fields)


class Report(Checker):
    """Follows some tokens behind an answer, up to the first that the full cache would not write."""

    _difference: tuple[int, int] | None = None  # Its position, and the full cache's token.

    def begin(self) -> None:
        self._sampler, self._checked = self._request.sampler.follower(), 0

    @property
    def is_due(self) -> bool:
        unchecked = len(self._request.tokens) - self._checked
        is_over = self._request.finish_reason is not None
        return self._difference is None and unchecked >= (1 if is_over else MOST_VERIFIED)

    def _check(self) -> None:
        tokens = self._request.tokens
        if not self._checked:
            self._compare(self._first_logits)
        if self._difference is None and (fed := tokens[self._checked - 1 : -1][:MOST_VERIFIED]):
            self._passes += 1
            self._compare(self._verifier.run(fed))
        if self._difference is not None:
            self._request.sampler.allowed_tokens = None
            del self._verifier  # This frees the full cache.

    def _compare(self, logits: Tensor) -> None:
        for row in logits.split(1):
            (token,) = sample(row, [self._sampler]).tolist()
            if token != self._request.tokens[self._checked]:
                self._difference = self._checked, token
                return
            self._sampler.put(token)
            self._checked += 1

    def result(self) -> Check:
        if self._difference is None:
            return self._result(same=True)
        (position, full_id), prompts = self._difference, self._engine.prompts
        token_id, before = self._request.tokens[position], self._request.tokens[:position][-1:]

        def text(token: int) -> str | None:
            return None if prompts is None else token_text(prompts.tokenizer, before, token)

        return self._result(
            same=False,
            position=position,
            token=text(token_id),
            token_id=token_id,
            full_token=text(full_id),
            full_token_id=full_id,
        )


class Exact(Checker):
    """Drafts from the small cache, and gives the request only the tokens of the full one."""

    _selects = True

    def begin(self) -> None:
        self.drafts: list[int] = []
        self._confidence, self._repairs = 1.0, 0
        self._selected_at = self._prompt_tokens, 0  # The length and the repairs at that time.
        self._sampler: SamplerState | None = None

    @property
    def sampler(self) -> SamplerState:
        """The sampler of the next decode step, which draws the numbers that the request's will."""
        if self._is_behind:
            return SamplerState(SamplingParams())  # That step's token is known, and is not used.
        self._sampler = self._sampler or self._request.sampler.guesser()
        return self._sampler

    @property
    def next_input(self) -> int:
        return (self._request.tokens + self.drafts)[self._fed]

    def take(self, token: int, logits: Tensor) -> None:
        """Takes a decode step's token, and the [vocabulary] logits that it was sampled from."""
        if self._fed == len(self._request.tokens) + len(self.drafts):
            assert self._sampler is not None
            self._sampler.put(token)
            self.drafts.append(token)
            self._confidence *= _chance_of_standing(token, logits)

    @property
    def is_due(self) -> bool:
        request, drafts = self._request, self.drafts
        if request.is_finished:
            return False
        # A pass gives one token more than it is shown drafts.
        room = min(LONGEST_DRAFT, request.max_tokens - len(request.tokens) - 1)
        has_ended = bool(drafts) and drafts[-1] in request.stops
        return len(drafts) >= room or has_ended or self._confidence < LEAST_CONFIDENCE

    def _check(self) -> None:
        request, verifier, drafts = self._request, self._verifier, self.drafts
        self.drafts, self._sampler, self._confidence = [], None, 1.0
        self._passes += 1
        logits = verifier.run([request.tokens[-1], *drafts])
        for row, draft in zip(logits.split(1), [*drafts, None], strict=True):
            (token,) = sample(row, [request.sampler]).tolist()
            self._repairs += draft not in (token, None)
            request.put(token)
            if token != draft or request.is_finished:
                break
        length = self._prompt_tokens + len(request.tokens) - 1
        is_rewound = request.sequence.length <= length or request.sequence.rewind(length)
        if request.is_finished and is_rewound:
            return
        verifier.rewind(length)
        if not is_rewound or self._is_stale(length):
            schedule = self._engine.schedule(request.policy)
            steps = request.planned_tokens - len(request.tokens)
            self._selected_at = length, self._repairs
            request.sequence = None  # The old cache is freed before the new one is made.
            request.sequence = verifier.select(schedule.policy, schedule.kept(length), steps)

    def _is_stale(self, length: int) -> bool:
        """Returns whether to select the small cache's tokens again, by the latest queries."""
        policy, (selected_at, repairs) = self._request.policy, self._selected_at
        return (policy is not None and policy.scorer is not None) and (
            length - selected_at >= TOKENS_BETWEEN_SELECTIONS
            or self._repairs - repairs >= REPAIRS_BETWEEN_SELECTIONS
        )

    @property
    def _fed(self) -> int:
        """How many of the answer's tokens and drafts the small cache holds."""
        return self._request.sequence.length - self._prompt_tokens

    @property
    def _is_behind(self) -> bool:
        """Whether the small cache lacks a verified token, as it does once a whole draft stood."""
        return self._fed < len(self._request.tokens) - 1

    def result(self) -> Check:
        return self._result(same=True, repairs=self._repairs)


def _chance_of_standing(token: int, logits: Tensor) -> float:
    """Estimates whether the full cache agrees with a drafted token, from its lead over the next.

    The curve follows SmolLM2-135M's summaries. A poor estimate costs only time.
    """
    (best, second), leaders = (part.tolist() for part in logits.topk(2))
    lead = best - second if token == leaders[0] else 0
    return 1 - math.exp(-2 * lead) / 2
