"""One evaluation example: a prompt, its expected answers, and how to score them."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvsift.io.texts import common_prefix
from kvsift.text.prompts import Message, Prompts, Turn

if TYPE_CHECKING:
    from kvsift.protocol.conversation import Conversation


@dataclass(frozen=True, kw_only=True)
class Example:
    context: str
    question: str
    """The user's message is `context + question`."""
    prefix: str = ""
    """The start of the answer, given in the prompt. It follows any repetition."""
    lead: str = ""
    """More of the answer's start, forced a token at a time as if the model were decoding it."""
    history: tuple[tuple[str, str], ...] = ()
    """The roles and contents of earlier messages."""
    logged_request: "Conversation | None" = None
    """If set, it is the whole prompt, built as the server would. `question` names it in reports."""
    chat: bool = True
    """Whether the model's chat template is used."""
    answers: tuple[str, ...] = ()
    metric: str = "contains"
    max_new_tokens: int = 64
    stops_at_newline: bool = False
    """Whether a newline token also ends the answer. Neither it nor EOS may then come first."""
    choices: tuple[str, ...] = ()
    """If there are choices, the answer is the likeliest of them, and nothing is generated."""
    classes: tuple[str, ...] = ()
    """Every label of a classification task."""
    facets: dict[str, int] = field(default_factory=dict)
    """The example's coordinates in a grid, such as a needle's length and depth."""
    shares_context: bool = False
    """Whether the next example is likely to ask about the same text."""
    origin: str = ""
    """Where the example came from, for error messages."""

    @property
    def digest(self) -> str:
        # Defaults are left out, so that adding a field does not change stored digests.
        fields = {
            entry.name: value
            for entry in dataclasses.fields(self)
            if (value := getattr(self, entry.name)) not in (entry.default, {})
            and entry.name not in ("origin", "shares_context")
        }
        if self.logged_request is not None:
            fields["logged_request"] = self.request_json
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def request_json(self) -> str:
        return (
            self.logged_request.model_dump_json(exclude_defaults=True)
            if self.logged_request
            else ""
        )

    def prompts(self, prompts: Prompts) -> Prompts:
        """Returns the model's `prompts`, with any tools that this example shows."""
        return self.logged_request.prompts(prompts) if self.logged_request else prompts

    def turn(self, prompts: Prompts) -> Turn:
        if self.logged_request is not None:
            return self.prompts(prompts).turn(self.messages)
        text = self.context + self.question
        if self.chat and (prompts.templated or not self.prefix):
            turn = prompts.turn([*self.messages, {"role": "user", "content": text}])
            prefix = prompts.encode_within(self.prefix)
            return Turn(turn.text, lambda content: turn.encode(content) + prefix)
        return prompts.plain_turn(text, "\n" * self.chat + self.prefix)

    def earlier_turn(self, prompts: Prompts) -> list[int]:
        """Returns the prompt that led to the history's last answer, or [] if there is none."""
        messages = self.messages
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        return self.prompts(prompts).conversation(messages[: answers[-1]]) if answers else []

    @property
    def messages(self) -> list[Message]:
        """The logged request's messages, or else the history."""
        if self.logged_request is not None:
            return self.logged_request.for_template()
        return [{"role": role, "content": content} for role, content in self.history]

    def opening(self, turn: Turn, ids: list[int]) -> list[int]:
        """Returns the prefix of `ids` that any other question on this context would share."""
        if not self.context.strip():
            return []
        shared = min(common_prefix(ids[:-2], turn.encode(self.context + other)) for other in "Q(")
        return ids[:shared]

    def longest_answer(self, prompts: Prompts) -> int:
        lengths = [len(prompts.encode_within(" " + choice)) for choice in self.choices]
        return max(lengths, default=self.max_new_tokens) + len(self.lead_tokens(prompts))

    def lead_tokens(self, prompts: Prompts) -> list[int]:
        return prompts.encode_within(self.lead)
