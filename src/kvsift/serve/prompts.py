"""Builds the prompts of an HTTP request. All the choices of one prompt share its prefill."""

from dataclasses import dataclass, field

import torch

from kvsift.engine.prompt import Prompt
from kvsift.engine.serving import SHORTEST_DOCUMENT
from kvsift.errors import KvsiftError
from kvsift.io.texts import Markup, common_prefix
from kvsift.models.capture import Activations, CaptureSpec, Logprobs, logprobs_of
from kvsift.models.support import Context
from kvsift.protocol.requests import MAX_CHOICES, ChatRequest, CompletionRequest
from kvsift.reader.answering import TurnBuilder
from kvsift.reader.tools import with_tools_kept
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.layout import turn_within
from kvsift.text.prompts import Prompts, Turn, last_user_turn

_CONNECTOR_TOKENS = 32


@dataclass
class ServedPrompt(TurnBuilder):
    tools: range = range(0)
    """The positions of the tools' definitions in the plain prompt. They are never evicted."""
    num_logprobs: int | None = None
    """If set, `logprobs` is filled in, with this many alternatives for each token."""
    logprobs: list[Logprobs] = field(default_factory=list)
    """The log-probabilities of the prompt's tokens after its first."""

    @property
    def max_length(self) -> int:
        """An upper bound on the prompt's tokens, with any repetition."""
        layout = self.layout
        repeated = len(layout.span) + _CONNECTOR_TOKENS if layout.head != layout.plain else 0
        return len(layout.plain) + repeated

    def document(self, before_question: str) -> list[int]:
        """Returns the tokens to the end of `before_question`, if they can be cached alone."""
        layout, needs_every_token = self.layout, self.num_logprobs is not None
        if not before_question or self.repeater.selector or self.tools or needs_every_token:
            return []
        # A token can span the boundary, so this encodes two different continuations.
        others = (type(layout.turn.text)(before_question + start) for start in "Q(")
        shared = min(common_prefix(layout.stem, layout.turn.encode(other)) for other in others)
        return layout.plain[:shared] if shared >= SHORTEST_DOCUMENT else []

    @property
    def preview(self) -> Prompt | None:
        if self.num_logprobs is None or len(self.layout.plain) < 2:
            return super().preview
        capture = CaptureSpec(losses=True, likeliest=self.num_logprobs)
        return Prompt(self.layout.plain[:-1], is_partial=True, capture=capture)

    def resolve(self, activations: Activations | None) -> Prompt:
        prompt = super().resolve(activations)
        if self.num_logprobs is not None and activations and activations.next_losses is not None:
            logits = -activations.next_losses[None]
            last = logprobs_of(logits, torch.tensor(prompt.ids[-1:]), self.num_logprobs)
            self.logprobs = activations.logprobs + last
        return with_tools_kept(prompt, self.layout.plain, self.tools)


def chat_turn(request: ChatRequest, prompts: Prompts, context: Context) -> tuple[Turn, str]:
    """Returns the user's last turn, and its text up to where a question would begin."""
    messages = request.for_template()
    texts = [message["content"] for message in messages if message["role"] != "assistant"]
    context.require_plausible_length(texts, prompts)
    turn, parts = prompts.turn(messages), request.messages[last_user_turn(messages)].content
    if len(parts) > 1:
        return turn, turn.text.removesuffix(parts[-1].text)
    return turn, _before_last_paragraph(turn.text)


def completion_turns(
    request: CompletionRequest, prompts: Prompts, context: Context, repeats: bool
) -> list[tuple[Turn, str]]:
    """Returns each prompt's turn, and its text up to where a question would begin."""
    if len(request.prompt) * request.n > MAX_CHOICES:
        raise KvsiftError(f"A request may ask for at most {MAX_CHOICES} choices in all.")

    def turn_of(prompt: str | list[int]) -> tuple[Turn, str]:
        if isinstance(prompt, list):
            if repeats:
                raise KvsiftError("Token ids are read as they are. Send text, or repeat: none.")
            return Turn(Markup(""), lambda _: list(prompt)), ""
        turn = prompts.raw_turn(prompt)
        if repeats:
            context.require_plausible_length([prompt], prompts)
            turn = turn_within(prompts, turn.encode(turn.text)) or turn
        return turn, _before_last_paragraph(turn.text)

    return list(map(turn_of, request.prompt))


def _before_last_paragraph(text: str) -> str:
    document, gap, _ = text.rstrip().rpartition(BLANK_LINE)
    return document + gap
