"""The settings for training a gate, whose defaults are the PartRep paper's."""

from dataclasses import dataclass
from fractions import Fraction

from kvsift.errors import KvsiftError, require_choice, require_count, require_number

DEFAULT_TAU = 0.15
"""The share of a prompt that PartRep repeats, and that a gate learns to pick."""
KINDS = ("mlp", "linear", "transformer")
SHORTEST_SEQUENCE, LONGEST_SEQUENCE = 10, 1024
BATCH_TOKENS = 4096
LEARNING_RATE = 1e-3
PATIENCE = 5


@dataclass(frozen=True, kw_only=True)
class Recipe:
    tokens: int = 3_000_000
    """The number of training tokens. Held-out tokens are in addition to these."""
    tau: float = DEFAULT_TAU
    kind: str = "mlp"
    keys: int = 64
    epochs: int = 25
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("tokens", self.tokens, SHORTEST_SEQUENCE)
        require_number("tau", self.tau, 0, 1, above=True)
        if self.tau == 1:
            raise KvsiftError(
                "With tau at 1 every token is repeated, so there is nothing to learn."
            )
        require_choice("kind of gate", self.kind, KINDS)
        require_count("keys", self.keys, 2)
        require_count("epochs", self.epochs, 1)
        require_count("seed", self.seed, 0)


HUNCH_RECIPE = Recipe(tokens=50_000, epochs=6)
"""`hunch` uses far fewer tokens, since each one trains every head and takes more disk space."""


def share_of(tokens: int, tau: float) -> int:
    """Returns `tau` of `tokens`, rounded down but at least 1."""
    return max(1, int(Fraction(str(tau)) * tokens))


def require_layer(layer: int, count: int) -> None:
    if not 1 <= layer <= count:
        raise KvsiftError(f"The model has no layer {layer}: its layers are 1 to {count}.")


def checked_layers(layers: list[int], layer_types: list[str]) -> list[int]:
    """Validates `layers`. The default is the full-attention layer nearest to the middle."""
    count = len(layer_types)
    for layer in layers:
        require_layer(layer, count)
    kinds = enumerate(layer_types, start=1)
    usable = [layer for layer, kind in kinds if kind == "full_attention"] or range(1, count + 1)
    return sorted(set(layers)) or [min(usable, key=lambda layer: abs(layer - count / 2))]
