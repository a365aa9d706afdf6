"""Defines the scorer interface: the layer that a scorer is given, and what it declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.io import own_code

NEEDS = ("queries", "received", "forecast", "replayed")
QUESTION_TOKENS = 64
"""How many of a prompt's last tokens count as its question, if none is marked."""


class Forecast(NamedTuple):
    """A Gaussian model of future queries. Both moments include the attention scale."""

    mean: Tensor  # [heads, group, dim]
    covariance: Tensor  # [heads, group, dim, dim]


class BudgetSharing(NamedTuple):
    """Says how heads compete for a budget."""

    across_layers: bool
    floor: float


class LateCut(NamedTuple):
    """A prompt that is to be answered is cut twice, so that the answer's queries can score it."""

    slack: int
    """The first cut keeps this multiple of the budget."""
    steps: int
    """The number of decode steps between the two cuts."""


class Traits(NamedTuple):
    """Properties that only built-in scorers declare."""

    sharing: BudgetSharing | None = None
    later_window: int = 0
    """How many of a later turn's last tokens are kept, if the scorer would not favour them."""
    for_documents: "Scorer | None" = None
    """The scorer to use instead when a document is cut before any question is known."""
    late_cut: LateCut | None = None
    asks_copying: bool = False
    asks_gate: bool = False
    is_headwise: bool = False
    """Each head's scores depend on that head alone, and padding before it changes none."""


class ScoreChecks:
    """Checks that scores are finite and non-negative, with one device read for all layers."""

    def __init__(self) -> None:
        self._sources: list[tuple[str, int]] = []
        self._extremes: list[Tensor] = []

    def add(self, scorer: str, layer: int, scores: Tensor) -> None:
        self._sources.append((scorer, layer))
        self._extremes += scores.aminmax()

    def results(self) -> Tensor:
        extremes = torch.stack([value.to(self._extremes[0].device) for value in self._extremes])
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
    """One layer of one sequence, at the time of a cut. Tokens are in order of position."""

    index: int
    budget: int
    """Tokens per head planned for this layer, the protected ones included."""
    keys: Tensor
    """[heads, tokens, dim], as cached: after rotary embedding. Heads are KV heads."""
    values: Tensor
    """[heads, tokens, dim]"""
    positions: Tensor
    """[heads, tokens]: each token's position. A shorter head is padded in front with -1."""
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
        """The mean and covariance of this turn's queries, rotated to the next 512 positions."""
        return self._declared("forecast")

    @property
    def replayed(self) -> Tensor:
        """[heads, tokens], float32: the peak attention received while the text is replayed."""
        return self._declared("replayed")[..., 0]

    def _declared(self, need: str) -> Any:
        if need not in self._needed:
            raise KvsiftError(f"A scorer that reads layer.{need} must set needs = ({need!r},).")
        return self._needed[need]


class Scorer:
    """Says how much each token deserves to stay. Subclass it and write `score`."""

    window: int = 0
    """How many last tokens are always kept. Their queries give `layer.attention`."""
    sinks: int = 0
    """How many first tokens are always kept."""
    needs: tuple[str, ...] = ()
    """Costly fields of `Layer` to collect during prefill, by name."""
    _traits = Traits()

    def score(self, layer: Layer) -> Tensor:
        """Returns [heads, tokens] finite scores >= 0. Higher ones stay; ties go to the earlier."""
        raise KvsiftError(f"The scorer {type(self).__name__} has no score(layer) method.")

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        """Returns each layer's budget, given the mean `budget` and the sequence's `tokens`."""
        return [budget] * layers

    def preference(self, layer: Layer) -> float | None:
        """Returns the layer's weight, or None. With weights, layers share the budget pro rata."""
        return None


@dataclass(frozen=True)
class FunctionScorer(Scorer):
    """A plain function used as a scorer."""

    function: Callable[[Layer], Tensor]

    def score(self, layer: Layer) -> Tensor:
        return self.function(layer)


@dataclass(frozen=True)
class Wrapper(Scorer):
    """Changes another scorer's scores, or how the budget is divided."""

    base: Scorer
    """Gives the first scores, the protected tokens and the layers' budgets."""

    def _inherit(self, *more_needs: str, **changed_traits: Any) -> None:
        """Copies the base scorer's declarations to this wrapper, with these changes."""
        base = as_scorer(self.base)
        if (for_documents := traits(base).for_documents) is not None:
            changed_traits["for_documents"] = replace(self, base=for_documents)
        vars(self).update(base=base, window=base.window, sinks=base.sinks)
        vars(self).update(needs=(*base.needs, *more_needs))
        vars(self).update(_traits=traits(base)._replace(**changed_traits))

    def score(self, layer: Layer) -> Tensor:
        return checked_scores(self.base, layer)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return self.base.allocate(budget, tokens, layers)

    def preference(self, layer: Layer) -> float | None:
        return self.base.preference(layer)


@dataclass(frozen=True)
class Refined(Wrapper):
    """Changes any scorer's scores by a function of your own, as GraphKV does by its graph."""

    function: Callable[[Layer, Tensor], Tensor]
    """Maps a layer and the base's [heads, tokens] scores to new scores. It may have `needs`."""

    def __post_init__(self) -> None:
        own_code.require_function("refinement", self.function, "layer", "scores")
        self._inherit(*own_code.declared(self.function, "needs"), is_headwise=False)

    def score(self, layer: Layer) -> Tensor:
        # A base may return statistics that forks share, and the function may edit its argument.
        return self.function(layer, checked_scores(self.base, layer).clone())


def traits(scorer: Scorer) -> Traits:
    """Returns a scorer's traits. Only this file reads private fields of `Scorer` and `Layer`."""
    return scorer._traits  # noqa: SLF001


def is_built_in(scorer: Scorer) -> bool:
    """Returns whether kvsift wrote all of the scorer, including any scorer that it wraps."""
    if isinstance(scorer, FunctionScorer | Refined):
        return False
    wraps_one = not isinstance(scorer, Wrapper) or is_built_in(scorer.base)
    return wraps_one and type(scorer).__module__.startswith("kvsift.")


def replayed_squares(layer: Layer) -> Tensor:
    """Returns [heads, tokens], float32: the sum of squared attention from a replay."""
    return layer._declared("replayed")[..., 1]  # noqa: SLF001


def copying(layer: Layer) -> Tensor:
    """Returns [heads], from 0 to 1: how strongly each head attends to a repeat of its text."""
    return layer._declared("copying")()  # noqa: SLF001


def unrotated_keys(layer: Layer) -> Tensor:
    """Returns a [heads, tokens, dim] float32 copy of the keys, with any known rotation undone."""
    return layer._declared("unrotated")()  # noqa: SLF001


def gate_inputs(layer: Layer) -> Tensor:
    """Returns a gate's input: [heads, tokens, key dim + value dim], float32."""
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
    """Runs a scorer and validates its scores. Returns [heads, tokens], float32."""
    scores = scorer.score(layer)
    name = own_code.name_of(getattr(scorer, "function", scorer))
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
