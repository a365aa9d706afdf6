"""Finds a turn's text among its prompt's tokens, and checks that its repetition will fit."""

import re
import uuid
from dataclasses import dataclass

import torch

from kvsift.gate.recipe import share_of
from kvsift.io.texts import Markup, common_prefix
from kvsift.models.support import Context, ContextError
from kvsift.repeat.connectors import BLANK_LINE, Connector
from kvsift.repeat.methods import Method, PartRep
from kvsift.repeat.picker import Picker, Splitter
from kvsift.text.prompts import Content, Prompts, Turn

_ROOM_TO_ANSWER = 256


def turn_within(prompts: Prompts, ids: list[int]) -> Turn | None:
    """Returns the last user message in `ids`, or else all but their last line. None if blank."""
    whole = prompts.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    opening, text, ending = _last_message(prompts, whole) or _without_last_line(whole)
    if not prompts.without_markers(Markup(text)).strip():
        return None

    def encode(content: Content) -> list[int]:
        parts = content if isinstance(content, tuple) else (content,)
        return prompts.plain((Markup(opening), *parts, Markup(ending)))

    return Turn(Markup(text), encode)


def _last_message(prompts: Prompts, whole: str) -> tuple[str, str, str] | None:
    if not prompts.templated:
        return None
    placeholder = uuid.uuid4().hex
    message = {"role": "user", "content": placeholder}
    earlier = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}]
    first, _, closing = prompts.render([message]).partition(placeholder)
    later = prompts.render([*earlier, message]).partition(placeholder)[0]
    header = first[len(first) - common_prefix(first[::-1], later[::-1]) :]
    if not (header.strip() and closing.strip()):
        return None
    before, closed, ending = whole.rpartition(closing)
    opening, opened, text = before.rpartition(header)
    return (opening + opened, text, closed + ending) if opened else None


def _without_last_line(whole: str) -> tuple[str, str, str]:
    """Splits off the last line, which is where an answer starts, as in `Answer:`."""
    last = re.search(r"\n[^\n]+\n?\Z", whole)
    return ("", whole[: last.start()], last[0]) if last else ("", whole, "")


@dataclass(frozen=True)
class Layout:
    turn: Turn
    plain: list[int]
    """The prompt with no repetition."""
    head: list[int]
    """The rewritten prompt up to the end of the text, which no choice of repetition changes."""
    start: int
    """The position at which the text begins."""

    @property
    def span(self) -> range:
        return range(self.start, len(self.head))

    @property
    def stem(self) -> list[int]:
        """The prefix that the prompt has both with and without its repetition."""
        return self.head[: common_prefix(self.head, self.plain[:-1])]


class Planner:
    """Plans a repetition from the tokenizer alone, without the model's weights."""

    def __init__(self, method: Method, prompts: Prompts, context: Context) -> None:
        self.method, self.prompts, self.context = method, prompts, context
        self.connector = Connector.of(getattr(method, "connector", "none"))
        self._splitter = Splitter(prompts.tokenizer, prompts.marker_ids)

    def lay_out(self, turn: Turn) -> Layout:
        """Returns the layout. Raises if the prompt, with its repetition, is past the context."""
        self.context.require_plausible_length([turn.text], self.prompts)
        plain = turn.encode(turn.text)
        self.context.require_fits(len(plain))
        if not self.method.appends:
            return Layout(turn, plain, plain, 0)
        # A token can span a boundary, so each is found by encoding two different continuations.
        joined = turn.encode(self.connector.joining(turn.text, "Q"))
        head = joined[: common_prefix(joined, turn.encode((turn.text, BLANK_LINE, "\u00a7")))]
        start = min(common_prefix(head, turn.encode(other)) for other in "Q(")
        layout, limit = Layout(turn, plain, head, start), self.context.length
        if limit and self.method.is_optional:
            limit -= min(_ROOM_TO_ANSWER, limit // 8)
        # A repetition has at most twice the text's tokens, if a space follows every one.
        if limit is not None and len(joined) + 2 * len(layout.span) > limit:
            needed = len(joined) - 1 + self.method.expected_tokens(self, layout)
            if needed > limit and self.method.is_optional:
                return Layout(turn, plain, plain, len(plain))
            if needed > limit:
                raise ContextError(
                    f"The prompt's {len(plain):,} tokens fit the model's context of {limit:,}, but "
                    f"with its repetition it has about {needed:,}. Shorten it, or repeat less."
                )
        return layout

    def picker(self, layout: Layout, window: str) -> Picker:
        return Picker(self._splitter.split(layout.head, layout.span), window)

    def tokens_in(self, repeated: str) -> int:
        """Returns the repetition's length, as it is tokenised after the connector."""
        spaced = "".join(self.connector.before).endswith(" ")
        return len(self.prompts.encode_within(" " * spaced + repeated)) if repeated else 0

    def max_added_tokens(self, repeated: str) -> int:
        """Bounds the tokens that a repetition adds, by its bytes, without tokenising it."""
        return 8 + len("".join(self.connector.joining("", repeated)).encode())

    def cap(self, method: PartRep, picker: Picker) -> int | None:
        cap = method.cap
        return cap if cap is None or isinstance(cap, int) else share_of(picker.tokens, cap)

    def tokens_of_a_random_pick(self, method: PartRep, layout: Layout) -> int:
        """Estimates PartRep's length. Windows grow a random pick about as much as a real one."""
        picker = self.picker(layout, method.window)
        scores = torch.rand(len(layout.head), generator=torch.Generator().manual_seed(0))
        tokens = self.tokens_in(picker.text(picker.best(scores.tolist(), method.tau)))
        return min(tokens, self.cap(method, picker) or tokens)
