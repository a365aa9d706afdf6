"""Turns messages into token ids.

A marker is a special token, or an added token that the chat template uses. A marker in a user's
text is encoded as ordinary text, unless that text is a `Markup`.
"""

import copy
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

from kvsift.errors import KvsiftError
from kvsift.io.texts import Markup, common_prefix, require_text
from kvsift.text import chat_template
from kvsift.text.chat_template import Arguments, Message
from kvsift.text.responses import ResponseFormat
from kvsift.text.tokenizer import Piecewise, convert_mistral_tokenizer

_PIECE = 2**14  # `fewest_tokens` encodes this many characters at a time.
_SPLIT_TOKENS = 16  # Splitting a text in two adds fewer tokens than this.

Content = str | tuple[str, ...]


class Turn(NamedTuple):
    """The user's last message, and a way to build the prompt around it."""

    text: str
    encode: Callable[[Content], list[int]]
    """Returns the whole prompt's ids, with the given content in place of `text`."""


class TurnStart(NamedTuple):
    """The part of the assistant's turn that is already in the prompt."""

    opening: str
    """The template's text after the previous message, which may open or close the reasoning."""
    written: str = ""
    """The text of a message that the model is to continue."""


def user_message(document: str, question: str) -> Message:
    require_text("document", document)
    question = require_text("question", question).strip()
    return {"role": "user", "content": f"{document}\n\n{question}"}


def question_messages(document: str, question: str, system: str | None = None) -> list[Message]:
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


class _MarkerEscaper:
    """Replaces the markers in a user's text with placeholders while a template is rendered."""

    def __init__(self) -> None:
        self.separator = uuid.uuid4().hex
        self.removed: list[str] = []

    def __call__(self, content: Any, markers: re.Pattern[str]) -> Any:
        if isinstance(content, dict):
            return {self(key, markers): self(value, markers) for key, value in content.items()}
        if isinstance(content, list):
            return [self(item, markers) for item in content]
        if not isinstance(content, str | tuple):
            return content
        parts = content if isinstance(content, tuple) else (content,)
        return "".join(
            "".join(run) if trusted else markers.sub(self._remove, "".join(run))
            for trusted, run in groupby(parts, lambda part: isinstance(part, Markup))
        )

    def _remove(self, marker: re.Match[str]) -> str:
        self.removed.append(marker[0])
        return f"{self.separator}{len(self.removed) - 1}{self.separator}"


class Prompts:
    """Builds one model's prompts with its tokenizer and chat template."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer = convert_mistral_tokenizer(tokenizer)
        self._encode = Piecewise(tokenizer).encode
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
        self._marker_text_ids: dict[str, list[int]] = {}
        self.marker_ids = set(tokenizer.convert_tokens_to_ids(list(markers)))

    def at_time(self, now: datetime) -> "Prompts":
        """Returns a copy with a fixed clock, so that a dated template still matches its cache."""
        prompts = copy.copy(self)
        prompts.now = now
        return prompts

    def with_arguments(self, arguments: Arguments) -> "Prompts":
        """Returns a copy that passes these further arguments to the template."""
        if not arguments:
            return self
        prompts = copy.copy(self)
        prompts.arguments = self.arguments | arguments
        for cached in ("opening", "closing"):
            vars(prompts).pop(cached, None)
        return prompts

    def continuing(self) -> "Prompts":
        """Returns a copy that leaves the last message open if it is the assistant's."""
        continuing = copy.copy(self)
        continuing.continues = True
        return continuing

    def turn_start(self, messages: Sequence[Message]) -> TurnStart:
        """Returns how the answer to these messages starts, which can depend on any of them."""
        placeholder, *earlier, last = uuid.uuid4().hex, *messages
        masked = [*earlier, last | {"content": placeholder}]
        if not self._continues(messages):
            _, is_rendered, opening = self.render(masked).rpartition(placeholder)
            return TurnStart(opening if is_rendered else self.tokenizer.decode(self.closing))
        if earlier:
            masked[-2] = masked[-2] | {"content": placeholder}
        return TurnStart(
            self.render(masked).removesuffix(placeholder).rpartition(placeholder)[2],
            last["content"],
        )

    def _continues(self, messages: Sequence[Message]) -> bool:
        return self.continues and messages[-1]["role"] == "assistant"

    def question(self, document: str, question: str) -> list[int]:
        return self.conversation([user_message(document, question)])

    def before_question(self, document: str) -> list[int]:
        """Returns the prefix that all prompts with a question about `document` share."""
        # A token can span the boundary, so try both a letter and a punctuation mark.
        one, other = self.question(document, "Q"), self.question(document, "(")
        return one[: common_prefix(one, other)]

    @cached_property
    def opening(self) -> list[int]:
        """The template's tokens before the user's first message."""
        one, other = self._single_message("Q"), self._single_message("(")
        return one[: common_prefix(one, other)]

    @cached_property
    def closing(self) -> list[int]:
        """The template's tokens between the user's message and the answer."""
        one, other = self._single_message("Q"), self._single_message("7")
        return one[len(one) - common_prefix(one[::-1], other[::-1]) :]

    def question_tokens(self, question: str) -> int:
        """Counts the tokens from the start of a final question to the end of the prompt."""
        return len(self.encode_within(question.strip())) + len(self.closing)

    def _single_message(self, text: str) -> list[int]:
        return self.conversation([{"role": "user", "content": text}])

    def conversation(self, messages: Sequence[Message]) -> list[int]:
        """Returns the ids of the whole conversation, up to where the model's answer begins."""
        escape = _MarkerEscaper()

        def escaped(message: Message) -> Message:
            # The model's own reasoning tags must reach the template, which may strip them.
            return escape(
                message, self._special if message["role"] == "assistant" else self._markers
            )

        arguments = escape(self.arguments, self._markers)
        rendered = self.with_arguments(arguments).render(list(map(escaped, messages)))
        encode = partial(self._encode, add_special_tokens=not self.templated)
        return self._unescape(rendered, escape, encode)

    def encode_within(self, text: str) -> list[int]:
        """Encodes `text` as it would be encoded in the middle of a prompt."""
        escape = _MarkerEscaper()
        return self._unescape(escape(text, self._markers), escape, self._encode_inner)

    def plain(self, content: Content, add_special_tokens: bool = False) -> list[int]:
        """Encodes `content` without the chat template."""
        escape = _MarkerEscaper()
        encode = partial(self._encode, add_special_tokens=add_special_tokens)
        return self._unescape(escape(content, self._markers), escape, encode)

    def fewest_tokens(self, texts: Iterable[str], enough: int) -> int:
        """Returns a lower bound on the tokens in `texts`, and stops counting past `enough`."""
        count = 0
        for text in texts:
            for start in range(0, len(text), _PIECE):
                count += max(0, len(self._encode(text[start : start + _PIECE])) - _SPLIT_TOKENS)
                if count > enough:
                    return count
        return count

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def turn(self, messages: Sequence[Message]) -> Turn:
        index = last_user_turn(messages)

        def encode(content: Content) -> list[int]:
            turn = messages[index] | {"content": content}
            return self.conversation([*messages[:index], turn, *messages[index + 1 :]])

        return Turn(require_text("user's message", messages[index].get("content")), encode)

    def raw_turn(self, prompt: str, ending: str = "") -> Turn:
        """Returns a turn for an already formatted prompt, whose markers are encoded as markers."""
        if ending and ending.strip():
            require_text("ending", ending)
        return self.plain_turn(Markup(require_text("prompt", prompt)), Markup(ending))

    def plain_turn(self, text: str, ending: str) -> Turn:
        """Returns a turn whose prompt is `text` and then `ending`, without the chat template."""

        def encode(content: Content) -> list[int]:
            parts = content if isinstance(content, tuple) else (content,)
            return self.plain((*parts, ending), add_special_tokens=True)

        return Turn(text, encode)

    def without_markers(self, text: str) -> str:
        """Returns `text` without its markers if it is a `Markup`, and otherwise unchanged."""
        return self._markers.sub("", text) if isinstance(text, Markup) else text

    def _unescape(
        self, text: str, escape: _MarkerEscaper, encode: Callable[[str], list[int]]
    ) -> list[int]:
        first, *rest = text.split(escape.separator)
        ids = encode(first)
        for index, text_after in zip(rest[::2], rest[1::2], strict=True):
            ids += self._marker_as_text(escape.removed[int(index)]) + self._encode_inner(text_after)
        return ids

    def render(self, messages: list[Message]) -> str:
        return chat_template.render(
            self.tokenizer, messages, self.arguments, self.now, self._continues(messages)
        )

    def _encode_inner(self, text: str) -> list[int]:
        """Encodes after a throwaway character, since SentencePiece adds a space at the start."""
        for lead in "\n0a" if text else "":
            alone, together = self._encode(lead), self._encode(lead + text)
            if together[: len(alone)] == alone:
                return together[len(alone) :]
        return self._encode(text)

    def _marker_as_text(self, marker: str) -> list[int]:
        """Encodes a marker as ordinary text, splitting it until no piece is a marker."""
        if marker not in self._marker_text_ids:
            ids = self._encode_inner(marker)
            if len(marker) > 1 and not self.marker_ids.isdisjoint(ids):
                ids = self._marker_as_text(marker[:1]) + self._marker_as_text(marker[1:])
            self._marker_text_ids[marker] = ids
        return self._marker_text_ids[marker]
