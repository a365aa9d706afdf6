"""One prompt, with what counts as its answer."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field

from kvsift.io.texts import common_length
from kvsift.text.prompts import Content, Message, Prompts, Turn


@dataclass(frozen=True, kw_only=True)
class Example:
    context: str
    question: str
    """The user's turn is the two, joined as they are."""
    prefix: str = ""
    """The start of the answer, which the model is given. It follows any repetition."""
    lead: str = ""
    """The start of the answer too, but fed a token at a time, as if the model were writing it."""
    history: tuple[tuple[str, str], ...] = ()
    """The roles and contents of earlier messages."""
    chat: bool = True
    """Whether the model's chat template is used."""
    answers: tuple[str, ...] = ()
    metric: str = "contains"
    max_new_tokens: int = 64
    stops_at_newline: bool = False
    """If so, the newline's token ends the answer too, and neither end may be its first token."""
    choices: tuple[str, ...] = ()
    """If any, the answer is the likeliest of these, and nothing is generated."""
    classes: tuple[str, ...] = ()
    """Every label of a classification task."""
    facets: dict[str, int] = field(default_factory=dict)
    """Its place in a grid, such as a needle's length and depth."""
    shares_context: bool = False
    """Whether the next example is likely to ask about the same text."""
    origin: str = ""
    """What an error calls it."""

    @property
    def digest(self) -> str:
        # Without the defaults, so that a new field leaves earlier runs' digests as they were.
        fields = {
            entry.name: value
            for entry in dataclasses.fields(self)
            if (value := getattr(self, entry.name)) not in (entry.default, {})
            and entry.name != "origin"
        }
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]

    def turn(self, prompts: Prompts) -> Turn:
        text = self.context + self.question
        if self.chat and (prompts.templated or not self.prefix):
            turn, prefix = (
                prompts.turn([*self._messages, {"role": "user", "content": text}]),
                self.prefix,
            )
            return Turn(turn.text, lambda content: turn.encode(content) + prompts.following(prefix))
        ending = "\n" * self.chat + self.prefix

        def encode(content: Content) -> list[int]:
            parts = content if isinstance(content, tuple) else (content,)
            return prompts.plain((*parts, ending), add_special_tokens=True)

        return Turn(text, encode)

    def earlier_turn(self, prompts: Prompts) -> list[int]:
        """The prompt of the last answer in the history, if there is one."""
        answers = [at for at, (role, _) in enumerate(self.history) if role == "assistant"]
        return prompts.conversation(self._messages[: answers[-1]]) if answers else []

    @property
    def _messages(self) -> list[Message]:
        return [{"role": role, "content": content} for role, content in self.history]

    def opening(self, turn: Turn, ids: list[int]) -> list[int]:
        """The tokens of `ids` that any other question on this context would begin with too."""
        if not self.context.strip():
            return []
        shared = min(common_length(ids[:-2], turn.encode(self.context + other)) for other in "Q(")
        return ids[:shared]

    def longest_answer(self, prompts: Prompts) -> int:
        lengths = [len(prompts.following(" " + choice)) for choice in self.choices]
        return max(lengths, default=self.max_new_tokens) + len(self.lead_tokens(prompts))

    def lead_tokens(self, prompts: Prompts) -> list[int]:
        return prompts.following(self.lead) if self.lead else []
