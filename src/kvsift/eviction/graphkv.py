"""Implements GraphKV (Li, Jin and Zhang, 2025; arXiv 2509.00388), which refines any scorer."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.eviction.ranking import in_tiers, ranks_of, top
from kvsift.eviction.scorer import Layer, Wrapper, checked_scores
from kvsift.eviction.spelling import DEFAULT_COEFFICIENT

_VECTORS = {"q": "queries", "k": "keys", "v": "values"}
_SIMILARITIES = ("kk", "qq", "qk", "kv", "vv")
_SIGNALS: dict[str, Callable[[Tensor], Tensor]] = {
    "decay": lambda edges: 1 - edges,
    "enhance": lambda edges: 1 + edges,
    "evict": torch.zeros_like,
    "none": torch.ones_like,
}
_TOKENS_PER_NEIGHBOUR = 1000
_COSINES_PER_BLOCK = 2**22  # Under a fractional budget, all at once take quadratic memory.


def _overwritten(factors: Tensor, targets: Tensor, signals: Tensor) -> Tensor:
    """Gives each target its last signal. `scatter` would pick among them arbitrarily on a GPU."""
    order = torch.arange(targets.shape[1], device=targets.device).expand_as(targets)
    last = torch.full_like(factors, -1, dtype=torch.long).scatter_reduce_(1, targets, order, "amax")
    return signals.gather(1, last.clamp(min=0)).where(last >= 0, factors)


# Each takes the [heads, tokens] factors so far, and [heads, edges] targets with their signals.
_COMBINERS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "overwrite": _overwritten,
    "product": lambda factors, to, signals: factors.scatter_reduce_(1, to, signals, "prod"),
    "sum": lambda factors, to, signals: factors.scatter_add_(1, to, signals - 1),
}


@dataclass(frozen=True)
class GraphKV(Wrapper):
    """Discounts the tokens that resemble the best ones, so that what is kept is more varied."""

    _: KW_ONLY
    sources: float | int = 0.3
    """How many top tokens send a signal: a float is a share of the budget, an int a count."""
    neighbours: int | str = "adaptive"
    """How many tokens each source reaches. "adaptive" is one per 1,000 tokens."""
    max_neighbours: int = 8
    """The cap on "adaptive"."""
    rounds: int = 1
    similarity: str = "kk"
    """The vectors to compare, source first: q is the query, k the key and v the value."""
    signal: str = "decay"
    clip: bool = False
    """Treat a negative cosine as 0. In the paper, a negative cosine reverses the signal."""
    spare_sources: bool = False
    """No source is another's neighbour, as in the paper's Figure 3."""
    combine: str | None = None
    """How a token's signals combine: "product" (the paper's Eq. 5, and the default), "overwrite"
    (its Algorithm 2) or "sum" (its Figure 3)."""
    coefficient: float | None = None
    """Multiplies every cosine. The default is 0.1, which fits the paper's Table 2 best. If
    `combine` is given, the default is 1, so that each of those is exactly as the paper has it."""

    def __post_init__(self) -> None:
        if self.coefficient is None:
            vars(self)["coefficient"] = DEFAULT_COEFFICIENT if self.combine is None else 1
        if self.combine is None:
            vars(self)["combine"] = "product"
        if isinstance(self.sources, int):
            require_count("sources", self.sources, 1)
        else:
            require_number("sources", self.sources, 0, 1, above=True)
        if isinstance(self.neighbours, str):
            require_choice("neighbours setting", self.neighbours, ["adaptive"])
        else:
            require_count("neighbours", self.neighbours, 1)
        require_count("max_neighbours", self.max_neighbours, 1)
        require_count("rounds", self.rounds, 0)
        require_choice("similarity", self.similarity, _SIMILARITIES)
        require_choice("signal", self.signal, _SIGNALS)
        require_choice("way to combine", self.combine, _COMBINERS)
        require_number("coefficient", self.coefficient, 0, 1, above=True)
        for name in ("clip", "spare_sources"):
            if not isinstance(value := getattr(self, name), bool):
                raise KvsiftError(f"{name} must be true or false, not {value!r}.")
        # The graph's size depends on the sequence's length and budget, so heads cannot be stacked.
        self._inherit(*["queries"] * ("q" in self.similarity), is_headwise=False)

    def score(self, layer: Layer) -> Tensor:
        scores = checked_scores(self.base, layer)
        if self.rounds == 0 or self.signal == "none":
            return scores
        ranks = in_tiers(ranks_of(scores), layer.candidates.to(torch.int8))
        sources = ranks.topk(min(self._source_count(layer.budget), ranks.shape[1])).indices
        # Every round applies the same factors. A token near many sources can overflow float32.
        return (scores * self._factors(layer, sources) ** self.rounds).nan_to_num()

    def _source_count(self, budget: int) -> int:
        if isinstance(self.sources, int):
            return self.sources
        return max(1, int(Fraction(str(self.sources)) * budget))

    def _neighbour_count(self, tokens: int) -> int:
        if isinstance(self.neighbours, int):
            return self.neighbours
        return max(1, min(self.max_neighbours, tokens // _TOKENS_PER_NEIGHBOUR))

    def _factors(self, layer: Layer, sources: Tensor) -> Tensor:
        """Returns each token's combined signals, [heads, tokens], for [heads, sources] indices.

        The sources send in the order given, which is from the highest score down.
        """
        assert self.combine is not None
        assert self.coefficient is not None
        heads, tokens = layer.candidates.shape
        unit = {
            letter: F.normalize(getattr(layer, _VECTORS[letter]).float(), dim=-1)
            for letter in set(self.similarity)
        }
        senders, receivers = (unit[letter] for letter in self.similarity)
        if senders.shape != receivers.shape:
            raise KvsiftError(f"similarity={self.similarity} needs keys and values of one size.")
        out_of_graph = torch.where(layer.candidates, 0.0, -torch.inf).float()[:, None]
        if self.spare_sources:
            out_of_graph.scatter_(2, sources[:, None], -torch.inf)
        factors = senders.new_ones(heads, tokens + 1)  # The last column takes what is no edge.
        for block in sources.split(max(1, _COSINES_PER_BLOCK // (heads * tokens)), dim=1):
            vectors = senders.take_along_dim(block[..., None], dim=1)
            cosines = torch.baddbmm(out_of_graph, vectors, receivers.mT)  # [heads, block, tokens]
            cosines.scatter_(2, block[..., None], -torch.inf)
            edges, neighbours = top(cosines, self._neighbour_count(tokens))
            # A small layer can have fewer candidates than sources or neighbours.
            is_edge = edges.isfinite() & layer.candidates.gather(1, block)[..., None]
            edges = self.coefficient * edges.clamp(0 if self.clip else -1, 1)
            signals = _SIGNALS[self.signal](edges).flatten(1)
            targets = neighbours.where(is_edge, tokens).flatten(1)
            factors = _COMBINERS[self.combine](factors, targets, signals)
        return factors[:, :-1].clamp_(min=0)  # A sum can fall below 0, which a score may not.
