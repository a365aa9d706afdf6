"""The options for decoding an answer, and for reusing its cache in a later turn."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict, get_args

from kvsift.errors import KvsiftError, require_choice, require_count, require_number

DEFAULT_MAX_NEW_TOKENS = 256

Reuse = Literal["wide", "cut", "none"]
"""Which cache a later turn continues: the uncut one in the store, the cut one, or none."""

CheckMode = Literal["report", "exact"]


def require_check(check: str | None) -> None:
    if check is not None:
        require_choice("check", check, get_args(CheckMode))


def require_reuse(reuse: str) -> None:
    require_choice("kind of reuse", reuse, get_args(Reuse))


class Options(TypedDict, total=False):
    """The keyword arguments of every `ask`."""

    max_new_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    num_beams: int


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    num_beams: int = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    min_p: float = 0
    min_tokens: int = 0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """If set, each token's log-probability is recorded, with this many top alternatives."""

    @classmethod
    def of(cls, options: Options) -> "SamplingParams":
        for name in options:
            require_choice("option", name, list(Options.__annotations__))
        return cls(**options)

    def __post_init__(self) -> None:
        require_count("max_new_tokens", self.max_new_tokens, 1)
        require_count("num_beams", self.num_beams, 1)
        if self.temperature is not None:
            require_number("temperature", self.temperature, 0)
        if self.top_k is not None:
            require_count("top_k", self.top_k, 1)
        if self.top_p is not None:
            require_number("top_p", self.top_p, 0, 1, above=True)
        if self.seed is not None:
            require_count("seed", self.seed, 0)
        if self.samples and self.num_beams > 1:
            raise KvsiftError("Beam search does not take temperature, top_k or top_p.")

    @property
    def samples(self) -> bool:
        if self.temperature is None:
            return self.top_k is not None or self.top_p is not None
        return self.temperature > 0
