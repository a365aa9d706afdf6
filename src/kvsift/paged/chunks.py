"""Dividing a prompt into chunks, and joining the model's outputs for them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from kvsift.engine.prompt import Prompt
from kvsift.eviction.policy import LONGEST_GUIDE, Policy
from kvsift.eviction.scorer import QUESTION_TOKENS
from kvsift.models.runner import Output

_ENDING_TOKENS = 8


class Chunk(NamedTuple):
    stop: int
    guide: list[int]
    """The end of the prompt, prefilled after the chunk so that its queries score it."""


def _tail(question: int | None, policy: Policy) -> int:
    """The end of a prompt that no early chunk reaches into."""
    asking = QUESTION_TOKENS if question is None else question
    return max(1, policy.scorer.window if policy.scorer else 0, min(asking, LONGEST_GUIDE))


def chunk_stops(first: int, tokens: int, question: int | None, policy: Policy) -> range:
    size = policy.mode.chunk
    return range(0) if size is None else range(first + size, tokens - _tail(question, policy), size)


def _takes_a_guide(policy: Policy) -> bool:
    return bool(policy.scorer and policy.scorer.window and "replayed" not in policy.needs)


def focus_guide(prompt: Prompt, policy: Policy) -> list[int]:
    """The marked question, then the prompt's very end, where a template opens the answer."""
    if (focus := prompt.marks.focus) is None or not _takes_a_guide(policy):
        return []
    ending = prompt.ids[max(focus.stop, len(prompt.ids) - _ENDING_TOKENS) :]
    return (prompt.ids[focus.start : focus.stop] + ending)[-LONGEST_GUIDE:]


def early_chunks(prompt: Prompt, first: int, policy: Policy, budget: int) -> Iterator[Chunk]:
    """Of the tokens from `first` on, every chunk but the last, which holds the whole question."""
    asks = _takes_a_guide(policy) and prompt.question != 0
    guide = focus_guide(prompt, policy) or (
        prompt.ids[-_tail(prompt.question, policy) :] if asks else []
    )
    for stop in chunk_stops(first, len(prompt.ids), prompt.question, policy):
        yield Chunk(stop, guide if stop > budget else [])


def with_blanks(output: Output, tokens: int) -> Output:
    """As if a guide had followed in the same forward pass."""

    def padded(part: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(part, (0, 0, 0, tokens))

    states = output.hidden_states
    return Output(padded(output.logits), states and tuple(map(padded, states)))


class ChunkOutputs:
    """What a single call on the whole prompt would have given."""

    def __init__(self, tokens: int, logits: int) -> None:
        self._first_wanted = tokens - logits
        self._logits: list[torch.Tensor] = []
        self._states: list[list[torch.Tensor]] = []

    def wanted(self, start: int, stop: int) -> int:
        """How many logits of the tokens from `start` to `stop`."""
        return max(0, stop - max(start, self._first_wanted))

    def add(self, output: Output, start: int, stop: int, guide: int) -> None:
        end = output.logits.shape[1] - guide
        if wanted := self.wanted(start, stop):
            self._logits.append(output.logits[:, end - wanted : end])
        if output.hidden_states is not None:
            self._states.append([state[:, : stop - start] for state in output.hidden_states])

    def ending_with(self, last: Output, guide: int) -> Output:
        logits, states = last
        if guide:
            logits, states = logits[:, :-guide], states and tuple(own[:, :-guide] for own in states)
        if self._logits:
            logits = torch.cat([*self._logits, logits], dim=1)
        if self._states:
            layers = zip(*self._states, states or (), strict=True)
            states = tuple(torch.cat(layer, dim=1) for layer in layers)
        return Output(logits, states)
