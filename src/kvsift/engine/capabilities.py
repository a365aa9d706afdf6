"""States what an engine can do, and refuses a policy that needs more."""

from dataclasses import dataclass, replace

from kvsift.errors import KvsiftError
from kvsift.eviction.names import parse_policy, policy_text
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import Scorer, Wrapper, traits
from kvsift.eviction.scorers import Auto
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
    replays: bool = True
    gates: bool = True
    """The engine can run `hunch`'s gate."""
    renumbers: bool = True
    holds_any_scorer: bool = True
    """`hold` works with a scorer that needs queries from before its window."""
    byte_budgets: bool = True
    rotary: bool = True
    """The engine knows the rotary embedding, which `renumber` and forecast queries need."""
    cache_bits: tuple[int, ...] = (8, 4)
    shared_prefill: bool = True
    """Forks of one partial prompt can be cut by different policies, and decoded as a batch."""
    attends_to_store: bool = True
    """The engine reads a stored cache one layer at a time, so the whole need not fit in memory."""
    prefills_unquantised: bool = True
    """Under `cache_bits`, keys and values are quantised only after the prefill has used them."""

    def require_cuts(self, otherwise: str) -> None:
        if not self.cuts:
            raise KvsiftError(f"kvsift cannot evict from {self.name}{otherwise}.")

    def fitted(self, policy: Policy) -> Policy:
        """Returns a policy that has passed `require`, as the engine runs it."""
        scorer = policy.scorer
        if self.unequal_heads or scorer is None or isinstance(scorer, Even):
            return policy
        # A scorer may plan unequal layers at some lengths only, so `Even` is always applied.
        base = parse_policy(scorer.stands_for) if isinstance(scorer, Auto) else scorer
        return replace(policy, scorer=Even(base or scorer))

    def require(self, policy: Policy, text: str | None = None) -> None:
        """Refuses a policy that the engine cannot run. The message calls the policy `text`."""
        scorer, mode, name = policy.scorer, policy.mode, self.name
        if scorer is not None or mode.in_use:
            self.require_cuts(". Use the policy full")
        if mode.renumber and not self.renumbers:
            raise KvsiftError(
                f"kvsift cannot renumber in {name}. Use chunks, within the model's context."
            )
        if not self.rotary and (mode.renumber or "forecast" in policy.needs):
            raise KvsiftError(
                f"{'renumber' if mode.renumber else 'A forecast of the queries'} needs rotary "
                f"positions of fixed frequencies, which kvsift did not find in {name}."
            )
        if mode.cache_bits and mode.cache_bits not in self.cache_bits:
            raise KvsiftError(
                f"In {name}, keys and values of this size cannot be stored in {mode.cache_bits} "
                f"bits. {'Use 8.' if self.cache_bits else 'Leave out the cache bits.'}"
            )
        if policy.budget.unit == "bytes" and not self.byte_budgets:
            raise KvsiftError(
                f"In {name} a budget is a number of tokens, or a fraction of the prompt."
            )
        if scorer is None:
            return
        text = text or policy_text(scorer, spells_defaults=False) or "module:scorer"
        needs_replay, needs_gate = "replayed" in scorer.needs, traits(scorer).asks_gate
        if (needs_replay and not self.replays) or (needs_gate and not self.gates):
            raise KvsiftError(
                f"{text} needs a {'replay' if needs_replay else 'gate'}, which kvsift does not "
                f"have in {name}. Use {'even:recital' if self.replays else 'auto'}."
            )
        is_equal = not traits(scorer).sharing and _has_equal_layers(scorer)
        if not (self.unequal_heads or is_equal or isinstance(scorer, Auto)):
            raise KvsiftError(
                f"{text} keeps more in some heads or layers than in others, and in {name} all "
                f"hold the same count. Use even:{text}."
            )
        if mode.hold and scorer.needs and not self.holds_any_scorer:
            raise KvsiftError(f"{text} needs every query of a prompt, so it cannot hold in {name}.")


def _has_equal_layers(scorer: Scorer) -> bool:
    if isinstance(scorer, Wrapper):
        return isinstance(scorer, Even) or _has_equal_layers(scorer.base)
    budgets = scorer.allocate(_SAMPLE_BUDGET, 8 * _SAMPLE_BUDGET, _SAMPLE_LAYERS)
    return set(budgets) == {_SAMPLE_BUDGET} and type(scorer).preference is Scorer.preference
