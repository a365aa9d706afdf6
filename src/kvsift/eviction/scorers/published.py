"""The scorers from published papers, and a random baseline."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.eviction.scorer import QUESTION_TOKENS, BudgetSharing, Layer, Scorer, Traits
from kvsift.eviction.shares import round_keeping_total

_POOLS: dict[str, Callable[..., Tensor]] = {"avg": F.avg_pool1d, "max": F.max_pool1d}


def _require_kernel(kernel: int) -> None:
    require_count("kernel", kernel, 1)
    if kernel % 2 == 0:
        raise KvsiftError(f"kernel must be odd, so that it has a centre, not {kernel}.")


def _pool_before_window(scores: Tensor, window: int, kernel: int, pooling: str) -> Tensor:
    """Smooths [heads, group, tokens] along the keys, to [heads, tokens] with 0 in the window."""
    tokens = scores.shape[-1]
    if tokens <= window:
        return scores.new_zeros(scores.shape[0], tokens)
    # The window is dropped first, or its large scores would leak onto the tokens before it.
    pooled = _POOLS[pooling](scores[..., :-window], kernel, 1, kernel // 2)
    return F.pad(pooled.mean(dim=1), (0, window))


@dataclass(frozen=True, kw_only=True)
class SnapKV(Scorer):
    """Keeps what the end of the prompt attends to, and its surroundings (Li et al., 2024)."""

    # The defaults are the settings of the GraphKV paper.
    window: int = 32
    kernel: int = 7
    """How many adjacent keys share a score."""
    pooling: str = "avg"
    """How those keys' scores are pooled: "avg" or "max"."""

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        _require_kernel(self.kernel)
        require_choice("pooling", self.pooling, _POOLS)

    def score(self, layer: Layer) -> Tensor:
        votes = layer.attention.sum(dim=2)  # [heads, group, tokens]
        return _pool_before_window(votes, self.window, self.kernel, self.pooling)


@dataclass(frozen=True, kw_only=True)
class PyramidKV(SnapKV):
    """Uses SnapKV's scores, with budgets that fall linearly with depth (Cai et al., 2024)."""

    beta: float = 20
    """The last layer gets 1 / beta of the mean budget, not counting the window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta, 1)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        if layers == 1:
            return [budget]
        mean = budget - self.window
        first = min(2 * mean - mean / Fraction(self.beta), Fraction(tokens - self.window))
        last = 2 * mean - first
        budgets = [first + (last - first) * layer / (layers - 1) for layer in range(layers)]
        return [self.window + count for count in round_keeping_total(budgets)]


@dataclass(frozen=True, kw_only=True)
class CAKE(Scorer):
    """Scores keys by the mean and variance of attention (Qin et al., 2025).

    Layers that spread their attention get more of the budget.
    """

    window: int = 32
    kernel: int = 5
    gamma: float = 200
    """The weight of the variance over the window's queries, relative to their mean."""
    tau1: float = 1
    """A layer's preference is entropy ** (1 / tau1) * variance ** (1 / tau2)."""
    tau2: float = 1

    def __post_init__(self) -> None:
        require_count("window", self.window, 1)
        _require_kernel(self.kernel)
        require_number("gamma", self.gamma, 0)
        require_number("tau1", self.tau1, 0, above=True)
        require_number("tau2", self.tau2, 0, above=True)

    def score(self, layer: Layer) -> Tensor:
        attention = layer.attention  # [heads, group, window, tokens]
        scores = attention.mean(dim=2) + self.gamma * _variance(attention)
        return _pool_before_window(scores, self.window, self.kernel, "avg")

    def preference(self, layer: Layer) -> float:
        attention = layer.attention[..., : -self.window]
        entropy = torch.special.entr(attention).sum().cpu().double()
        variance = _variance(attention).sum().cpu().double()
        return float(entropy ** (1 / self.tau1) * variance ** (1 / self.tau2))


def _variance(attention: Tensor) -> Tensor:
    """Returns the sample variance over the queries, or 0 if there is only one."""
    deviations = attention - attention.mean(dim=2, keepdim=True)
    return deviations.square_().sum(dim=2) / max(1, attention.shape[2] - 1)


@dataclass(frozen=True, kw_only=True)
class H2O(Scorer):
    """Keeps the heavy hitters: the keys that the whole prompt attended to most.

    This is H2O (Zhang et al., 2023) in the one-pass form that the GraphKV paper uses.
    """

    window: int = 32
    needs = ("received",)

    def __post_init__(self) -> None:
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.received


@dataclass(frozen=True)
class TOVA(Scorer):
    """Keeps what the last token attends to, the same in every head (Oren et al., 2024)."""

    window = 1

    def score(self, layer: Layer) -> Tensor:
        return layer.attention[:, :, -1].mean(dim=(0, 1)).expand_as(layer.positions)


@dataclass(frozen=True, kw_only=True)
class KNorm(Scorer):
    """Keeps the keys of smallest L2 norm, with no window or sinks (Devoto et al., 2024)."""

    skip_layers: int = 0
    """How many leading layers keep every token, on top of the budget. The authors use 2."""

    def __post_init__(self) -> None:
        require_count("skip_layers", self.skip_layers, 0)

    def allocate(self, budget: int, tokens: int, layers: int) -> list[int]:
        return [tokens if layer < self.skip_layers else budget for layer in range(layers)]

    def score(self, layer: Layer) -> Tensor:
        # Use the reciprocal, since GraphKV's decay would increase a negated norm.
        return 1 / layer.keys.float().norm(dim=-1).clamp_min(torch.finfo(torch.float32).tiny)


@dataclass(frozen=True)
class KeyDiff(Scorer):
    """Keeps the keys that point furthest from their head's mean direction (Park et al., 2025)."""

    _traits = Traits(later_window=QUESTION_TOKENS)

    def score(self, layer: Layer) -> Tensor:
        unit = F.normalize(layer.keys.float(), dim=-1)
        mean_direction = F.normalize(unit.sum(dim=1, keepdim=True), dim=-1)
        return (1 - (unit * mean_direction).sum(dim=-1)).clamp(min=0)


@dataclass(frozen=True, kw_only=True)
class ExpectedAttention(Scorer):
    """Keeps what queries distributed like the prompt's would attend to (Devoto et al., 2025)."""

    sinks: int = 4
    needs = ("forecast",)
    _traits = Traits(later_window=QUESTION_TOKENS)

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        mean, covariance = layer.forecast
        keys = layer.keys.float()
        # One query head of each group at a time keeps every temporary as small as the keys.
        variances = [((keys @ matrix) * keys).sum(dim=-1) for matrix in covariance.unbind(1)]
        logits = mean @ keys.mT + torch.stack(variances, dim=1) / 2  # [heads, group, tokens]
        masked = torch.finfo(torch.float32).min
        probabilities = logits.masked_fill(~layer.candidates[:, None], masked).softmax(dim=-1)
        return probabilities.mean(dim=1) * layer.values.float().norm(dim=-1)


@dataclass(frozen=True, kw_only=True)
class KVzip(Scorer):
    """Keeps what the model needs to repeat the text, ranked across heads (Kim et al., 2025)."""

    sinks: int = 4
    needs = ("replayed",)
    _traits = Traits(BudgetSharing(across_layers=True, floor=0), later_window=QUESTION_TOKENS)

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.replayed


@dataclass(frozen=True, kw_only=True)
class Streaming(Scorer):
    """Keeps the first few tokens and the most recent, at their positions (Xiao et al., 2024)."""

    sinks: int = 4

    def __post_init__(self) -> None:
        require_count("sinks", self.sinks, 0)

    def score(self, layer: Layer) -> Tensor:
        return layer.positions + 1


@dataclass(frozen=True, kw_only=True)
class Random(Scorer):
    """Keeps a uniform sample in each head. It is the baseline that any scorer should beat."""

    seed: int = 0
    window: int = 0

    def __post_init__(self) -> None:
        require_count("seed", self.seed, 0)
        require_count("window", self.window, 0)

    def score(self, layer: Layer) -> Tensor:
        # A separate CPU generator chooses alike on any device, and does not disturb sampling.
        # The last position is in the seed so that a later turn does not repeat the draw.
        seed_text = f"{self.seed}/{layer.index}/{int(layer.positions.max())}"
        generator = torch.Generator().manual_seed(random.Random(seed_text).getrandbits(32))
        return torch.rand(layer.positions.shape, generator=generator, device="cpu")
