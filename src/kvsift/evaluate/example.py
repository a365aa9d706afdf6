"""One evaluation example: a prompt, its expected answers, and how to score them."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field

from kvsift.io.texts import common_prefix
from kvsift.text.prompts import Message, Prompts, Turn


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
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    def turn(self, prompts: Prompts) -> Turn:
        text = self.context + self.question
        if self.chat and (prompts.templated or not self.prefix):
            turn = prompts.turn([*self._messages, {"role": "user", "content": text}])
            prefix = prompts.encode_within(self.prefix)
            return Turn(turn.text, lambda content: turn.encode(content) + prefix)
        return prompts.plain_turn(text, "\n" * self.chat + self.prefix)

    def earlier_turn(self, prompts: Prompts) -> list[int]:
        """Returns the prompt that led to the history's last answer, or [] if there is none."""
        answers = [i for i, (role, _) in enumerate(self.history) if role == "assistant"]
        return prompts.conversation(self._messages[: answers[-1]]) if answers else []

    @property
    def _messages(self) -> list[Message]:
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
