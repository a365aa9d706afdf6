"""The ways to repeat a prompt, their options, and the text that names them."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.gate.recipe import DEFAULT_TAU
from kvsift.io.option_text import build
from kvsift.repeat.connectors import Connector

SELECTORS = ("gate", "surprisal", "low-loss", "random", "attention")
WINDOWS = ("none", "word", "neighbours")


@dataclass(frozen=True, kw_only=True)
class Method:
    def __post_init__(self) -> None:
        if hasattr(self, "tau"):
            require_number("tau", self.tau, 0, 1, above=True)
        if hasattr(self, "connector"):
            Connector.of(self.connector)

    @property
    def evicts(self) -> bool:
        """Whether it cuts the cache by a rule of its own."""
        return isinstance(self, Echo | FullH2O | FullTrail)

    def without_its_cut(self) -> "Method":
        """For where something else cuts the cache, or nothing can. Only `auto` gives way."""
        return self


@dataclass(frozen=True, kw_only=True)
class PartRep(Method):
    """Repeats the tokens that the model found hardest to predict (Widjaja et al., 2026)."""

    tau: float = DEFAULT_TAU
    """The share of the prompt's tokens to pick."""
    selector: str | None = None
    """By default "gate", or "surprisal" where no gate fits the model."""
    gate: str | os.PathLike[str] | None = None
    """A file, a folder or a name on the Hub. By default, any known gate that fits."""
    window: str = "none"
    """What comes along with a picked token: "none", its "word", or that and its "neighbours"."""
    cap: int | float | None = None
    """The most to repeat, windows included: tokens, or a fraction of the prompt's."""
    connector: str = "natural"
    """A connector's name, or your own text, with {} where the repeated tokens go."""
    seed: int = 0
    """For the random selector."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.selector is not None:
            require_choice("selector", self.selector, SELECTORS)
        if self.gate is not None and self.selector not in (None, "gate"):
            raise KvsiftError(f"The {self.selector} selector takes no gate.")
        require_choice("window", self.window, WINDOWS)
        if isinstance(self.cap, int):
            require_count("cap", self.cap, 1)
        elif self.cap is not None:
            require_number("cap, as a fraction,", self.cap, 0, 1, above=True)
        require_count("seed", self.seed, 0)


@dataclass(frozen=True, kw_only=True)
class NoRepetition(Method):
    pass


@dataclass(frozen=True, kw_only=True)
class Full(Method):
    connector: str = "none"


@dataclass(frozen=True, kw_only=True)
class Echo(Full):
    """Drops the first copy's cache once both are read."""


@dataclass(frozen=True, kw_only=True)
class FullH2O(Full):
    """Cuts both copies by H2O, to the prompt's length and tau more."""

    tau: float = DEFAULT_TAU


@dataclass(frozen=True, kw_only=True)
class FullTrail(Full):
    """Cuts both copies by `trail`, to no more than the prompt would take alone."""

    keep: float = 0.6
    """Nor more than this share of what was read."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("keep", self.keep, 0, 1, above=True)


@dataclass(frozen=True, kw_only=True)
class FullIfItFits(Full):
    """Repeats nothing where the context has no room for a second copy."""


@dataclass(frozen=True, kw_only=True)
class Auto(FullIfItFits, FullTrail):
    """It takes no options, so that a later release may choose otherwise."""

    connector: str = field(default="none", init=False)
    keep: float = field(default=FullTrail.keep, init=False)

    def without_its_cut(self) -> Method:
        return FullIfItFits()


@dataclass(frozen=True, kw_only=True)
class Summary(Method):
    tau: float = DEFAULT_TAU
    connector: str = "Summary: {}"


@dataclass(frozen=True, kw_only=True)
class Lingua(Method):
    tau: float = DEFAULT_TAU
    compressor: str = "openai-community/gpt2"


@dataclass(frozen=True, kw_only=True)
class LinguaAppended(Lingua):
    connector: str = "Summary: {}"


@dataclass(frozen=True, kw_only=True)
class LinguaOfFull(Lingua):
    """The model reads only a compression of the prompt said twice."""


METHODS: dict[str, type[Method]] = {
    "auto": Auto,
    "partrep": PartRep,
    "none": NoRepetition,
    "full": Full,
    "summary": Summary,
    "llmlingua": LinguaAppended,
    "llmlingua-full": LinguaOfFull,
    "echo": Echo,
    "full-h2o": FullH2O,
    "full-trail": FullTrail,
}
_SPELLING = re.compile(r"\s*(?P<name>[\w-]+)\s*(?:\((?P<options>.*)\))?\s*", re.DOTALL)


def parse_method(repeat: str | Method, **more: Any) -> Method:
    """`more` holds further options, None where they are not set."""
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
    given = {option: value for option, value in more.items() if value is not None}
    return build(name, METHODS[name], spelling["options"], given)
