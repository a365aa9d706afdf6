"""What the server adds to a prompt as it is prefilled: pinned tools, and log-probabilities."""

import dataclasses
from dataclasses import dataclass, field

import torch

from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.io.texts import common_length
from kvsift.models.capture import CaptureSpec
from kvsift.models.logprobs import Logprobs, logprobs_of
from kvsift.reader.answering import TurnBuilder


@dataclass
class ServedTurn(TurnBuilder):
    tools: range = range(0)
    """Where their definitions lie in the plain prompt."""
    likeliest: int | None = None
    """If set, `logprobs` gets those of the prompt's tokens after its first."""
    logprobs: list[Logprobs] = field(default_factory=list)

    def __call__(self, prefill_start: PrefillStart) -> Prompt:
        prompt = super().__call__(prefill_start)
        ids, plain, tools = prompt.ids, self.layout.plain, self.tools
        if self.likeliest is not None and len(ids) > 1:
            seen = prefill_start(ids[:-1], CaptureSpec(losses=True, likeliest=self.likeliest))
            assert seen.next_losses is not None
            last = logprobs_of(-seen.next_losses[None], torch.tensor(ids[-1:]), self.likeliest)
            self.logprobs = seen.logprobs + last
        if not tools:
            return prompt
        if tools.stop > common_length(ids, plain):  # They follow a repetition.
            added = len(ids) - len(plain)
            tools = range(tools.start + added, tools.stop + added)
        marks = dataclasses.replace(prompt.marks, keep=(tools, *prompt.marks.keep))
        return dataclasses.replace(prompt, marks=marks)
