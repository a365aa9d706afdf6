"""What a scorer is given, and what it declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.errors import KvsiftError

NEEDS = ("queries", "received", "forecast", "replayed")
QUESTION_TOKENS = 64
"""How much of a prompt's end is taken for its question, where nothing says."""


class Forecast(NamedTuple):
    """The queries to come, as a Gaussian. The attention's scale is already in both."""

    mean: Tensor  # [heads, group, dim]
    covariance: Tensor  # [heads, group, dim, dim]


class BudgetSharing(NamedTuple):
    """How heads compete for a budget."""

    across_layers: bool
    floor: float


class LateCut(NamedTuple):
    """A prompt that is to be answered is cut twice, so that the answer's own queries score it."""

    slack: int
    """The budgets that the first cut keeps."""
    steps: int
    """The decode steps between the two."""


class Traits(NamedTuple):
    """What only built-in scorers declare."""

    sharing: BudgetSharing | None = None
    later_window: int = 0
    """So many of a later turn's last tokens stay, for a scorer that would not favour a question."""
    for_documents: "Scorer | None" = None
    """The scorer to use instead where a text is evicted from before any question is known."""
    late_cut: LateCut | None = None
    asks_copying: bool = False
    asks_gate: bool = False
    is_headwise: bool = False
    """Each head's scores depend on that head alone, and padding before it changes none."""


class ScoreChecks:
    """Whether scores were finite and non-negative, read from the device once for all layers."""

    def __init__(self) -> None:
        self._sources: list[tuple[str, int]] = []
        self._extremes: list[Tensor] = []

    def add(self, scorer: str, layer: int, scores: Tensor) -> None:
        self._sources.append((scorer, layer))
        self._extremes += scores.aminmax()

    def results(self) -> Tensor:
        extremes = torch.stack([own.to(self._extremes[0].device) for own in self._extremes])
        return (extremes.isfinite() & (extremes >= 0)).view(-1, 2).all(dim=1).long()

    def verify(self, results: list[int]) -> None:
        if not all(results):
            scorer, layer = self._sources[results.index(0)]
            raise KvsiftError(
                f"The scorer {scorer} gave a negative or non-finite score in layer {layer}. Scores "
                "must be finite and at least 0; a model that overflows float16 also does this."
            )


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One layer of one sequence, at the end of a prompt. Tokens are in order of position."""

    index: int
    budget: int
    """Tokens per head planned for this layer, the protected ones included."""
    keys: Tensor
    """[heads, tokens, dim], as cached: after rotary embedding. Heads are KV heads."""
    values: Tensor
    """[heads, tokens, dim]"""
    positions: Tensor
    """[heads, tokens]: where each token stood. A head that holds fewer begins with -1."""
    candidates: Tensor
    """[heads, tokens], bool: the tokens that compete for the budget."""
    _attend: Callable[[], Tensor] | None = field(default=None, repr=False)
    _needed: Mapping[str, Any] = field(default_factory=dict, repr=False)
    _checks: ScoreChecks | None = field(default=None, repr=False)

    @cached_property
    def attention(self) -> Tensor:
        """[heads, group, window, tokens], float32: what the last `window` queries attend to."""
        if self._attend is None:
            raise KvsiftError("A scorer that reads layer.attention must set a window above 0.")
        return self._attend()

    @property
    def received(self) -> Tensor:
        """[heads, tokens], float32: attention summed over the prompt, averaged over a group."""
        return self._declared("received")

    @property
    def queries(self) -> Tensor:
        """[heads, tokens, dim]: each token's query, averaged over a group. Zero in past turns."""
        return self._declared("queries")

    @property
    def forecast(self) -> Forecast:
        """The mean and covariance of this turn's queries, as the next 512 positions turn them."""
        return self._declared("forecast")

    @property
    def replayed(self) -> Tensor:
        """[heads, tokens], float32: the most attention from the model saying the text again."""
        return self._declared("replayed")[..., 0]

    def _declared(self, need: str) -> Any:
        if need not in self._needed:
            raise KvsiftError(f"A scorer that reads layer.{need} must set needs = ({need!r},).")
        return self._needed[need]


class Scorer:
    """Says how much each token deserves to stay. Subclass it and write `score`."""

    window: int = 0
    """The last tokens: always kept, and the queries behind `layer.attention`."""
    sinks: int = 0
    """The first tokens: always kept."""
    needs: tuple[str, ...] = ()
    """Costly fields of `Layer` to collect during prefill, by name."""
    _traits = Traits()

    def score(self, layer: Layer) -> Tensor:
        """Return [heads, tokens], finite and non-negative. Higher stays; ties go to the earlier."""
        raise KvsiftError(f"The scorer {type(self).__name__} has no score(layer) method.")

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        """Plan each layer's budget, given the mean `budget` and the `tokens` seen."""
        return [budget] * layers

    def preference(self, layer: Layer) -> float | None:
        """Return a weight to have the layers share the whole budget in proportion to it."""
        return None


@dataclass(frozen=True)
class FunctionScorer(Scorer):
    """A plain function used as a scorer."""

    function: Callable[[Layer], Tensor]

    def score(self, layer: Layer) -> Tensor:
        return self.function(layer)


@dataclass(frozen=True)
class Wrapper(Scorer):
    """Changes another scorer's scores, or how they are spent."""

    base: Scorer
    """Gives the first scores, the protected tokens and the layers' budgets."""

    def _inherit(self, **own: Any) -> None:
        base = as_scorer(self.base)
        if traits(base).for_documents is not None:
            raise KvsiftError("auto stands for two scorers. Wrap linger or recital in its place.")
        shared = ("window", "sinks", "needs", "_traits")
        for name, value in ({"base": base} | {n: getattr(base, n) for n in shared} | own).items():
            object.__setattr__(self, name, value)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return self.base.allocate(budget, tokens, layers)

    def preference(self, layer: Layer) -> float | None:
        return self.base.preference(layer)


def traits(scorer: Scorer) -> Traits:
    """Scorer and Layer are public classes, so only this file reaches their private parts."""
    return scorer._traits  # noqa: SLF001


def scores_heads_apart(scorer: Scorer) -> bool:
    """Returns whether the scorer may be given the heads of several sequences as one layer."""
    # A user's subclass inherits the trait, but may score otherwise.
    is_built_in = type(scorer).__module__.startswith("kvsift.")
    base_does = not isinstance(scorer, Wrapper) or scores_heads_apart(scorer.base)
    return is_built_in and traits(scorer).is_headwise and base_does


def replayed_squares(layer: Layer) -> Tensor:
    """[heads, tokens], float32: the attention from a replay, squared and summed over it."""
    return layer._declared("replayed")[..., 1]  # noqa: SLF001


def copying(layer: Layer) -> Tensor:
    """[heads], from 0 to 1: how strongly each head attends to an earlier copy of its text."""
    return layer._declared("copying")()  # noqa: SLF001


def unrotated_keys(layer: Layer) -> Tensor:
    """[heads, tokens, dim], float32: without their rotary positions, where those are known."""
    return layer._declared("unrotated")()  # noqa: SLF001


def gate_inputs(layer: Layer) -> Tensor:
    """[heads, tokens, key and value], float32"""
    return torch.cat([unrotated_keys(layer), layer.values.float()], dim=-1)


def gate_of(layer: Layer) -> Callable[[Tensor], Tensor]:
    return layer._declared("gate")(layer.keys.device)  # noqa: SLF001


def as_scorer(source: object) -> Scorer:
    if isinstance(source, Scorer):
        return source
    if isinstance(source, type) and issubclass(source, Scorer):
        return source()
    if callable(source) and not isinstance(source, type):
        return FunctionScorer(source)
    raise KvsiftError(f"{source!r} is not a scorer: give a kvsift.Scorer or a function of a layer.")


def checked_scores(scorer: Scorer, layer: Layer) -> Tensor:
    """Run a scorer and hold it to its contract. Returns [heads, tokens], float32."""
    scores = scorer.score(layer)
    source = getattr(scorer, "function", type(scorer))
    name = getattr(source, "__name__", repr(source))
    if not isinstance(scores, Tensor) or scores.shape != layer.positions.shape:
        got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise KvsiftError(
            f"The scorer {name} must return [heads, tokens] = {list(layer.positions.shape)}, "
            f"not {got}."
        )
    scores = scores.to(layer.keys.device, torch.float32)
    deferred = layer._checks  # noqa: SLF001
    checks = deferred or ScoreChecks()
    checks.add(name, layer.index, scores)
    if deferred is None:
        checks.verify(checks.results().tolist())
    return scores
