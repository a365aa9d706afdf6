"""Messages to token ids, with the template's markers in users' text left as text."""

import copy
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.io.texts import Markup, common_length, require_text
from kvsift.text import chat_template
from kvsift.text.chat_template import Arguments, Message
from kvsift.text.responses import ResponseFormat
from kvsift.text.tokenizer import Piecewise, with_markers

_PIECE = 2**14  # Characters.
_SEAM_TOKENS = 16  # More than parting a text can add.

Content = str | tuple[str, ...]


@dataclass(frozen=True)
class Turn:
    """What the user last said, in its surroundings."""

    text: str
    encode: Callable[[Content], list[int]]
    """The whole prompt, with some content in place of the text."""


class TurnStart(NamedTuple):
    """What a prompt already holds of the assistant's turn."""

    opening: str
    """The template's text after the previous message, which may open or close a thought."""
    written: str = ""
    """The text of a message that the model is to continue."""


def user_message(document: str, question: str) -> Message:
    require_text("document", document)
    question = require_text("question", question).strip()
    return {"role": "user", "content": f"{document}\n\n{question}"}


def asking_about(document: str, question: str, system: str | None = None) -> list[Message]:
    return [*system_messages(system), user_message(document, question)]


def system_messages(system: str | None) -> list[Message]:
    if system is None:
        return []
    return [{"role": "system", "content": require_text("system message", system)}]


def last_user_turn(messages: Sequence[Message]) -> int:
    if not all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in messages):
        raise KvsiftError('Each message must have a "role" and a "content".')
    turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not turns:
        raise KvsiftError("The messages hold no turn of the user's.")
    return turns[-1]


def _any_of(markers: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")


class _Shield:
    """Takes markers out of users' text while a template is rendered."""

    def __init__(self) -> None:
        self.fence = uuid.uuid4().hex
        self.hidden: list[str] = []

    def __call__(self, content: Any, markers: re.Pattern[str]) -> Any:
        if isinstance(content, dict):
            return {self(name, markers): self(own, markers) for name, own in content.items()}
        if isinstance(content, list):
            return [self(own, markers) for own in content]
        if not isinstance(content, str | tuple):
            return content
        parts = content if isinstance(content, tuple) else (content,)
        return "".join(
            "".join(run) if trusted else markers.sub(self._hide, "".join(run))
            for trusted, run in groupby(parts, lambda part: isinstance(part, Markup))
        )

    def _hide(self, marker: re.Match[str]) -> str:
        self.hidden.append(marker[0])
        return f"{self.fence}{len(self.hidden) - 1}{self.fence}"


class Prompts:
    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer = with_markers(tokenizer)
        self._piecewise = Piecewise(tokenizer)
        self.arguments = chat_template.template_arguments(tokenizer, thinking, template_args)
        self.response_format = ResponseFormat.of(tokenizer)
        self.now: datetime | None = None
        self.continues = False
        self.templated = bool(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        special = {*tokenizer.all_special_tokens, *(t.content for t in added if t.special)}
        # Some templates mark turns or reasoning with added tokens that are not flagged special.
        template = str(tokenizer.chat_template)
        markers = special | {
            token.content for token in added if token.content.strip() and token.content in template
        }
        self._special, self._markers = _any_of(special), _any_of(markers)
        self._spellings: dict[str, list[int]] = {}
        self.marker_ids = set(tokenizer.convert_tokens_to_ids(list(markers)))

    def on(self, now: datetime) -> "Prompts":
        """With the clock stopped, so that a template which states the date still fits its cache."""
        stopped = copy.copy(self)
        stopped.now = now
        return stopped

    def given(self, arguments: Arguments) -> "Prompts":
        """With further arguments for the template."""
        if not arguments:
            return self
        own = copy.copy(self)
        own.arguments = self.arguments | arguments
        for known in ("opening", "closing"):
            vars(own).pop(known, None)
        return own

    def continuing(self) -> "Prompts":
        """Returns prompts that leave the last message open if it is the assistant's."""
        continuing = copy.copy(self)
        continuing.continues = True
        return continuing

    def turn_start(self, messages: Sequence[Message]) -> TurnStart:
        """Returns how the answer to these messages starts, which can depend on any of them."""
        mark, *earlier, last = uuid.uuid4().hex, *messages
        marked = [*earlier, last | {"content": mark}]
        if not self._continues(messages):
            _, found, opening = self.render(marked).rpartition(mark)
            return TurnStart(opening if found else self.tokenizer.decode(self.closing))
        if earlier:
            marked[-2] = marked[-2] | {"content": mark}
        return TurnStart(
            self.render(marked).removesuffix(mark).rpartition(mark)[2], last["content"]
        )

    def _continues(self, messages: Sequence[Message]) -> bool:
        return self.continues and messages[-1]["role"] == "assistant"

    def question(self, document: str, question: str) -> list[int]:
        return self.conversation([user_message(document, question)])

    def before_question(self, document: str) -> list[int]:
        """The tokens that every question about `document` begins with."""
        # A token can span the boundary, so it is found by trying both a letter and a sign.
        one, other = self.question(document, "Q"), self.question(document, "(")
        return one[: common_length(one, other)]

    @cached_property
    def opening(self) -> list[int]:
        """What stands before a user's first message."""
        one, other = self._said("Q"), self._said("(")
        return one[: common_length(one, other)]

    @cached_property
    def closing(self) -> list[int]:
        """What stands between the user's message and the answer."""
        one, other = self._said("Q"), self._said("7")
        return one[len(one) - common_length(one[::-1], other[::-1]) :]

    def question_tokens(self, question: str) -> int:
        """From a question that ends the user's message to the end of the prompt."""
        return len(self.following(question.strip())) + len(self.closing)

    def _said(self, text: str) -> list[int]:
        return self.conversation([{"role": "user", "content": text}])

    def conversation(self, messages: Sequence[Message]) -> list[int]:
        """The whole history, up to where the model's answer begins."""
        shield = _Shield()

        def shielded(message: Message) -> Message:
            # The model's own reasoning tags must reach the template, which may strip them.
            return shield(
                message, self._special if message["role"] == "assistant" else self._markers
            )

        arguments = shield(self.arguments, self._markers)
        rendered = chat_template.render(
            self.tokenizer,
            list(map(shielded, messages)),
            arguments,
            self.now,
            self._continues(messages),
        )
        encode = partial(self._encode, add_special_tokens=not self.templated)
        return self._unshielded(rendered, shield, encode)

    def following(self, text: str) -> list[int]:
        """Text as it is tokenised in the middle of a prompt."""
        shield = _Shield()
        return self._unshielded(shield(text, self._markers), shield, self._continuation)

    def plain(self, content: Content, add_special_tokens: bool = False) -> list[int]:
        """Text with no template around it."""
        shield = _Shield()
        encode = partial(self._encode, add_special_tokens=add_special_tokens)
        return self._unshielded(shield(content, self._markers), shield, encode)

    def fewest_tokens(self, texts: Iterable[str], enough: int) -> int:
        """A lower bound, from as little of `texts` as it takes to pass `enough`."""
        count = 0
        for text in texts:
            for start in range(0, len(text), _PIECE):
                count += max(0, len(self._encode(text[start : start + _PIECE])) - _SEAM_TOKENS)
                if count > enough:
                    return count
        return count

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def turn(self, messages: Sequence[Message]) -> Turn:
        at = last_user_turn(messages)

        def encode(content: Content) -> list[int]:
            turn = messages[at] | {"content": content}
            return self.conversation([*messages[:at], turn, *messages[at + 1 :]])

        return Turn(require_text("user's message", messages[at].get("content")), encode)

    def raw_turn(self, prompt: str, ending: str = "") -> Turn:
        """A prompt that its author has formatted, so its markers are markers."""

        if ending and ending.strip():
            require_text("ending", ending)

        def encode(content: Content) -> list[int]:
            parts = content if isinstance(content, tuple) else (content,)
            return self.plain((*parts, Markup(ending)), add_special_tokens=True)

        return Turn(Markup(require_text("prompt", prompt)), encode)

    def words_of(self, text: str) -> str:
        """A turn's text, less any markers that are meant as such."""
        return self._markers.sub("", text) if isinstance(text, Markup) else text

    def _unshielded(
        self, text: str, shield: _Shield, encode: Callable[[str], list[int]]
    ) -> list[int]:
        first, *rest = text.split(shield.fence)
        ids = encode(first)
        for index, following in zip(rest[::2], rest[1::2], strict=True):
            ids += self._spelled_out(shield.hidden[int(index)]) + self._continuation(following)
        return ids

    def render(self, messages: list[Message]) -> str:
        return chat_template.render(
            self.tokenizer, messages, self.arguments, self.now, self._continues(messages)
        )

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._piecewise.encode(text, add_special_tokens)

    def _continuation(self, text: str) -> list[int]:
        """Encode behind a throwaway character, since SentencePiece puts a space at the start."""
        for lead in "\n0a" if text else "":
            alone, together = self._encode(lead), self._encode(lead + text)
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return self._encode(text)

    def _spelled_out(self, marker: str) -> list[int]:
        if marker not in self._spellings:
            self._spellings[marker] = self._spelling(marker)
        return self._spellings[marker]

    def _spelling(self, marker: str) -> list[int]:
        ids = self._continuation(marker)
        if len(marker) == 1 or self.marker_ids.isdisjoint(ids):
            return ids
        return self._spelled_out(marker[:1]) + self._spelled_out(marker[1:])
