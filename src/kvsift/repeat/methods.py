"""The repetition methods: each one's options and behaviour, and the text that names it.

Importing this does not import torch, so that a command can refuse a misspelt name at once.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.gate.recipe import DEFAULT_TAU, share_of
from kvsift.io import own_code
from kvsift.io.option_text import build
from kvsift.repeat.connectors import BLANK_LINE, Connector

if TYPE_CHECKING:
    from kvsift.repeat.layout import Layout, Planner
    from kvsift.repeat.own_selector import Tokens
    from kvsift.repeat.repeater import Repeater

SELECTORS = ("gate", "surprisal", "low-loss", "random", "attention")
WINDOWS = ("none", "word", "neighbours")
_ASK_FOR_SUMMARY = "Do not answer yet. Summarise the key facts of the text above in a few words."


@dataclass(frozen=True, kw_only=True)
class Method:
    """The base of the repetition methods. Its class variables say how a method behaves."""

    repeats: ClassVar[bool] = True
    appends: ClassVar[bool] = True
    """Whether the repetition follows the text. Otherwise it replaces the text."""
    is_optional: ClassVar[bool] = False
    """Whether to skip a repetition that would leave no room to answer, rather than fail."""
    doubles: ClassVar[bool] = False
    evicts: ClassVar[bool] = False
    """Whether the method cuts the cache by a rule of its own."""
    cut_policy: ClassVar[str | None] = None
    supports_mode: ClassVar[bool] = True
    reads_whole_prompt: ClassVar[bool] = False
    """Whether the method chooses from the whole prompt at once, which rules out chunks."""
    is_slow: ClassVar[bool] = False
    """Whether a model writes the repetition, which would stall a server's other streams."""

    def __post_init__(self) -> None:
        if hasattr(self, "tau"):
            require_number("tau", self.tau, 0, 1, above=True)
        if hasattr(self, "connector"):
            Connector.of(self.connector)

    @property
    def partrep(self) -> "PartRep | None":
        """The method itself if it is PartRep, which picks tokens by their scores, or else None."""
        return None

    def without_its_cut(self) -> "Method":
        """Returns the method to use if a policy cuts the cache instead, or no cut is possible."""
        return self

    def expected_tokens(self, planner: "Planner", layout: "Layout") -> int:
        return planner.tokens_in(planner.prompts.without_markers(layout.turn.text))

    def text(self, repeater: "Repeater", layout: "Layout") -> str:
        """Returns what to repeat, for a method with no selector."""
        return ""

    def cut_budget(self, layout: "Layout", tokens: int) -> int | None:
        """Returns the budget of `cut_policy`, for a prompt of `tokens` with its repetition."""
        return None

    def forgotten(self, layout: "Layout") -> range:
        """Returns the positions to drop from the cache after the prefill."""
        return range(0)

    def writing_flops(self, repeater: "Repeater", prompt: int, repeated: int) -> int:
        """Returns the FLOPs that `text` takes, given the prompt's and repetition's lengths."""
        return 0


@dataclass(frozen=True, kw_only=True)
class PartRep(Method):
    """Repeats the tokens that the model found hardest to predict (Widjaja et al., 2026)."""

    tau: float = DEFAULT_TAU
    """The share of the prompt's tokens to pick."""
    selector: "str | Callable[[Tokens], Any] | None" = None
    """What scores the tokens: a name, a function of your own, or its import path. The default is
    "gate", or "surprisal" if no gate fits the model."""
    gate: str | os.PathLike[str] | None = None
    """A file, a folder or a name on the Hub. By default, any known gate that fits."""
    window: str = "none"
    """What comes along with a picked token: "none", its "word", or that and its "neighbours"."""
    cap: int | float | None = None
    """The longest repetition, windows included, in tokens or as a fraction of the prompt."""
    connector: str = "natural"
    """A connector's name, or your own text, with {} where the repeated tokens go."""
    seed: int = 0
    """The seed of the random selector."""
    reads_whole_prompt = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_own_selector and not callable(self.selector):
            # The user's code is not imported yet, so that a server can refuse to run it.
            name = str(self.selector).partition("(")[0].strip()
            if name in SELECTORS:
                raise KvsiftError(f"The {name} selector takes no options in brackets.")
            if not own_code.is_import_path(name):
                require_choice("selector", name, [*SELECTORS, *own_code.installed("selector")])
        if self.gate is not None and self.selector not in (None, "gate"):
            name = own_code.name_of(self.selector) if callable(self.selector) else self.selector
            raise KvsiftError(f"The {name} selector takes no gate.")
        require_choice("window", self.window, WINDOWS)
        if isinstance(self.cap, int):
            require_count("cap", self.cap, 1)
        elif self.cap is not None:
            require_number("cap, as a fraction,", self.cap, 0, 1, above=True)
        require_count("seed", self.seed, 0)

    @property
    def partrep(self) -> "PartRep":
        return self

    @property
    def has_own_selector(self) -> bool:
        return self.selector not in (None, *SELECTORS)

    def expected_tokens(self, planner: "Planner", layout: "Layout") -> int:
        return planner.tokens_of_a_random_pick(self, layout)


@dataclass(frozen=True, kw_only=True)
class NoRepetition(Method):
    repeats = appends = False


@dataclass(frozen=True, kw_only=True)
class Full(Method):
    connector: str = "none"
    doubles = True

    def text(self, repeater: "Repeater", layout: "Layout") -> str:
        is_skipped = self.is_optional and not layout.span
        return "" if is_skipped else repeater.prompts.without_markers(layout.turn.text)


@dataclass(frozen=True, kw_only=True)
class Echo(Full):
    """Drops the first copy's cache once both copies are prefilled."""

    evicts, supports_mode = True, False

    def forgotten(self, layout: "Layout") -> range:
        return layout.span


@dataclass(frozen=True, kw_only=True)
class FullH2O(Full):
    """Cuts both copies by H2O, to the prompt's length plus `tau` of the text's."""

    tau: float = DEFAULT_TAU
    evicts, supports_mode, cut_policy = True, False, "h2o"

    def cut_budget(self, layout: "Layout", tokens: int) -> int:
        return len(layout.plain) + share_of(len(layout.span), self.tau)


@dataclass(frozen=True, kw_only=True)
class FullTrail(Full):
    """Cuts both copies by `trail`, to at most the prompt's length without its repetition."""

    keep: float = 0.6
    """The cut also keeps no more than this share of the two copies."""
    evicts, cut_policy = True, "trail"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("keep", self.keep, 0, 1, above=True)

    def cut_budget(self, layout: "Layout", tokens: int) -> int | None:
        is_repeated = tokens > len(layout.plain)
        return min(len(layout.plain), share_of(tokens, self.keep)) if is_repeated else None


@dataclass(frozen=True, kw_only=True)
class FullIfItFits(Full):
    is_optional = True


@dataclass(frozen=True, kw_only=True)
class AutoRepetition(FullIfItFits, FullTrail):
    """The repetition `auto`. It takes no options, so that a later release may choose otherwise."""

    connector: str = field(default="none", init=False)
    keep: float = field(default=FullTrail.keep, init=False)

    def without_its_cut(self) -> Method:
        return FullIfItFits()


@dataclass(frozen=True, kw_only=True)
class _Shortening(Method):
    """Has a model write a version of the text that is about `tau` of its length."""

    tau: float = DEFAULT_TAU
    reads_whole_prompt = is_slow = True

    def expected_tokens(self, planner: "Planner", layout: "Layout") -> int:
        return share_of(len(layout.span), self.tau)


@dataclass(frozen=True, kw_only=True)
class SelfSummary(_Shortening):
    connector: str = "Summary: {}"

    def text(self, repeater: "Repeater", layout: "Layout") -> str:
        request = layout.turn.encode((layout.turn.text, BLANK_LINE, _ASK_FOR_SUMMARY))
        return repeater.generate(request, self.expected_tokens(repeater.planner, layout))

    def writing_flops(self, repeater: "Repeater", prompt: int, repeated: int) -> int:
        flops = repeater.model.flops
        return flops.prefill(prompt + repeated) + flops.head * repeated


@dataclass(frozen=True, kw_only=True)
class Lingua(_Shortening):
    compressor: str = "openai-community/gpt2"
    copies: ClassVar[int] = 1
    """How many copies of the text are compressed together."""

    def text(self, repeater: "Repeater", layout: "Layout") -> str:
        words = repeater.prompts.without_markers(layout.turn.text)
        short = repeater.compressor(BLANK_LINE.join([words] * self.copies), self.tau)
        if not (short or self.appends):
            raise KvsiftError("LLMLingua left nothing of this prompt. Raise tau.")
        return short

    def writing_flops(self, repeater: "Repeater", prompt: int, repeated: int) -> int:
        flops, tokens = repeater.compressor.flops, prompt * self.copies
        return flops.prefill(tokens) + flops.head * tokens


@dataclass(frozen=True, kw_only=True)
class LinguaAppended(Lingua):
    connector: str = "Summary: {}"


@dataclass(frozen=True, kw_only=True)
class LinguaOfFull(Lingua):
    """Replaces the text with a compression of two copies of it."""

    appends, copies = False, 2


METHODS: dict[str, type[Method]] = {
    "auto": AutoRepetition,
    "partrep": PartRep,
    "none": NoRepetition,
    "full": Full,
    "summary": SelfSummary,
    "llmlingua": LinguaAppended,
    "llmlingua-full": LinguaOfFull,
    "echo": Echo,
    "full-h2o": FullH2O,
    "full-trail": FullTrail,
}
_SPELLING = re.compile(r"\s*(?P<name>[\w-]+)\s*(?:\((?P<options>.*)\))?\s*", re.DOTALL)


def parse_method(repeat: str | Method, **keywords: Any) -> Method:
    """Parses a name such as "partrep(tau=0.3)". Keywords that are not None add options."""
    if isinstance(repeat, Method):
        return repeat
    spelling = _SPELLING.fullmatch(repeat) if isinstance(repeat, str) else None
    if spelling is None:
        raise KvsiftError(
            f"Cannot read the repetition {repeat!r}. Write it as 'partrep', 'full' or "
            "'partrep(tau=0.3,window=word)'."
        )
    name = spelling["name"].lower()
    if name in SELECTORS:
        raise KvsiftError(f"{name} is a selector. Write it as 'partrep(selector={name})'.")
    require_choice("repetition", name, METHODS)
    options = {option: value for option, value in keywords.items() if value is not None}
    return build(name, METHODS[name], spelling["options"], options)
