"""Where a turn's text lies among its prompt's tokens, and whether its repetition will fit."""

from dataclasses import dataclass

import torch

from kvsift.gate.recipe import share_of
from kvsift.io.texts import common_length
from kvsift.models.support import Context, ContextError
from kvsift.repeat.connectors import BLANK_LINE, Connector
from kvsift.repeat.methods import Method, PartRep
from kvsift.repeat.picker import Picker, Splitter
from kvsift.text.prompts import Prompts, Turn


@dataclass(frozen=True)
class Layout:
    turn: Turn
    plain: list[int]
    """The prompt with no repetition."""
    head: list[int]
    """What the rewritten prompt begins with, whatever is repeated: up to the end of the text."""
    start: int
    """Where the text begins."""

    @property
    def span(self) -> range:
        return range(self.start, len(self.head))

    @property
    def stem(self) -> list[int]:
        """What the prompt begins with, repeated or not."""
        return self.head[: common_length(self.head, self.plain[:-1])]


class Planner:
    """What can be known of a repetition without the model's weights."""

    def __init__(self, method: Method, prompts: Prompts, context: Context) -> None:
        self.method, self.prompts, self.context = method, prompts, context
        self.connector = Connector.of(getattr(method, "connector", "none"))
        self._splitter = Splitter(prompts.tokenizer, prompts.marker_ids)

    def lay_out(self, turn: Turn) -> Layout:
        """Raises if the prompt, or the prompt with its repetition, is past the context."""
        self.context.require_not_far_past([turn.text], self.prompts)
        plain = turn.encode(turn.text)
        self.context.require_fits(len(plain))
        if not self.method.appends:
            return Layout(turn, plain, plain, 0)
        # A token can span a boundary, so each is found by trying two texts beyond it.
        joined = turn.encode(self.connector.joining(turn.text, "Q"))
        head = joined[: common_length(joined, turn.encode((turn.text, BLANK_LINE, "\u00a7")))]
        start = min(common_length(head, turn.encode(other)) for other in "Q(")
        layout = Layout(turn, plain, head, start)
        limit = self.context.length and self.method.token_limit(self.context.length)
        # A repetition's own tokens are at most twice the text's: a space may part each two.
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
        """As it is tokenised behind the connector."""
        spaced = "".join(self.connector.before).endswith(" ")
        return len(self.prompts.following(" " * spaced + repeated)) if repeated else 0

    def longest_addition(self, repeated: str) -> int:
        """An upper bound that needs no tokenising: a token is at least a byte."""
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
