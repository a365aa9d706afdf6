"""One prompt, with what counts as its answer."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field

from kvsift.io.token_ids import common_length
from kvsift.models.prompts import Content, Prompts, Turn


@dataclass(frozen=True, kw_only=True)
class Example:
    context: str
    question: str
    """The user's turn is the two, joined as they are."""
    prefix: str = ""
    """The start of the answer, which the model is given. It follows any repetition."""
    chat: bool = True
    """Whether the model's chat template is used."""
    answers: tuple[str, ...] = ()
    metric: str = "contains"
    max_new_tokens: int = 64
    choices: tuple[str, ...] = ()
    """If any, the answer is the likeliest of these, and nothing is generated."""
    classes: tuple[str, ...] = ()
    """Every label of a classification task."""
    facets: dict[str, int] = field(default_factory=dict)
    """Its place in a grid, such as a needle's length and depth."""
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
            turn, prefix = prompts.turn([{"role": "user", "content": text}]), self.prefix
            return Turn(turn.text, lambda content: turn.encode(content) + prompts.following(prefix))
        ending = "\n" * self.chat + self.prefix

        def encode(content: Content) -> list[int]:
            parts = content if isinstance(content, tuple) else (content,)
            return prompts.plain((*parts, ending), add_special_tokens=True)

        return Turn(text, encode)

    def opening(self, turn: Turn, ids: list[int]) -> list[int]:
        """The tokens of `ids` that any other question on this context would begin with too."""
        if not self.context.strip():
            return []
        shared = min(common_length(ids[:-2], turn.encode(self.context + other)) for other in "Q(")
        return ids[:shared]

    def longest_answer(self, prompts: Prompts) -> int:
        lengths = [len(prompts.following(" " + choice)) for choice in self.choices]
        return max(lengths, default=self.max_new_tokens)
