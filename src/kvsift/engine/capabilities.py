"""States what an engine can do, and refuses a policy that needs more."""

from dataclasses import dataclass

from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Scorer, Wrapper, traits
from kvsift.eviction.unequal import Even

_SAMPLE_BUDGET, _SAMPLE_LAYERS = 1024, 32


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    name: str
    """The engine's name in error messages, such as "vLLM"."""
    cuts: bool = True
    """The engine can evict, truncate and export, and a fork shares its parent's memory."""
    unequal_heads: bool = True
    """Heads and layers can keep different numbers of tokens."""
    replays_and_gates: bool = True
    holds_any_scorer: bool = True
    """`hold` works with a scorer that needs queries from before its window."""
    byte_budgets: bool = True
    rotary: bool = True
    """The engine knows the rotary embedding, which `renumber` and forecast queries need."""
    cache_bits: tuple[int, ...] = (8, 4)
    shared_prefill: bool = True
    """Forks of one partial prompt can be cut by different policies, and decoded as a batch."""

    def require_cuts(self, otherwise: str) -> None:
        if not self.cuts:
            raise KvsiftError(f"kvsift cannot evict from {self.name}{otherwise}.")

    def require(self, policy: Policy, text: str = "This policy") -> None:
        """Refuses a policy that the engine cannot run. The message calls the policy `text`."""
        scorer, mode, name = policy.scorer, policy.mode, self.name
        if scorer is not None or mode.in_use:
            self.require_cuts(". Use the policy full")
        if not self.rotary and (mode.renumber or "forecast" in policy.needs):
            raise KvsiftError(
                f"{'renumber' if mode.renumber else 'A forecast of the queries'} needs rotary "
                f"positions of fixed frequencies, which kvsift did not find in {name}."
            )
        if mode.cache_bits and mode.cache_bits not in self.cache_bits:
            raise KvsiftError(
                f"{mode.cache_bits} bits need keys and values of an even size. Use 8."
            )
        if policy.budget.unit == "bytes" and not self.byte_budgets:
            raise KvsiftError(
                f"In {name} a budget is a number of tokens, or a fraction of the prompt."
            )
        if scorer is None:
            return
        if not self.replays_and_gates and ("replayed" in scorer.needs or traits(scorer).asks_gate):
            raise KvsiftError(f"{text} needs a replay or a gate, and kvsift has neither in {name}.")
        if not self.unequal_heads and (traits(scorer).sharing or not _has_equal_layers(scorer)):
            raise KvsiftError(
                f"{text} keeps more in some heads or layers than in others, and {name} has one "
                f"block table for all. Use even:{text}."
            )
        if mode.hold and scorer.needs and not self.holds_any_scorer:
            raise KvsiftError(f"{text} needs every query of a prompt, so it cannot hold in {name}.")


def _has_equal_layers(scorer: Scorer) -> bool:
    if isinstance(scorer, Wrapper):
        return isinstance(scorer, Even) or _has_equal_layers(scorer.base)
    budgets = scorer.allocate(_SAMPLE_BUDGET, 8 * _SAMPLE_BUDGET, _SAMPLE_LAYERS)
    return set(budgets) == {_SAMPLE_BUDGET} and type(scorer).preference is Scorer.preference
