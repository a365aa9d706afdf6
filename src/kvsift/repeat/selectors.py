"""How much each token deserves repeating."""

import dataclasses
import shlex
import warnings
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.prompt import PrefillStart
from kvsift.errors import KvsiftError
from kvsift.gate import registry
from kvsift.gate.file import Gate, load
from kvsift.identity.gate_search import adapter_of, announce
from kvsift.identity.model import Identity
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.repeat.methods import Method, PartRep


@dataclass(frozen=True)
class Scores:
    values: Tensor
    """[tokens], from the prompt's first on. Higher is repeated first."""
    next_losses: Tensor | None = None
    """[vocabulary]: the loss of whatever token comes next."""


def require_gate(method: PartRep, model: Identity) -> None:
    """Refuses a named gate that does not fit, or the lack of one that the method insists on."""
    if method.gate is not None:
        load(str(method.gate)).require_fits(model)
    elif method.selector == "gate" and registry.candidates(model, None).best() is None:
        raise _no_gate(model)


def with_gate_of(method: Method, label: str | None) -> Method:
    """Where the method names no gate, names the one that gave the scores with this label.

    A saved document thus keeps its gate after a better one has been trained.
    """
    if label is None or not isinstance(method, PartRep):
        return method
    if method.gate is not None or method.selector not in (None, "gate"):
        return method
    gate = registry.with_checksum(label)
    return method if gate is None else dataclasses.replace(method, gate=gate.source)


def _gate_for(method: PartRep, model: Identity, adapter: str | None) -> Gate | None:
    """Returns None where no gate fits and the method can do without."""
    if method.gate is not None:
        named = load(str(method.gate))
        named.require_fits(model)
        announce(named)
        return named
    gate = registry.candidates(model, adapter).choose()
    if gate is None and method.selector == "gate":
        raise _no_gate(model)
    return gate


def _no_gate(model: Identity) -> KvsiftError:
    return KvsiftError(f"No gate fits {model.name}. {_how_to_train(model)}")


def _how_to_train(model: Identity) -> str:
    return f"Train one with: kvsift gate train CORPUS --model {shlex.quote(model.name)}"


class Selector:
    def __init__(self, method: PartRep, model: Any, tokenizer: Any) -> None:
        self._seed, self.gate = method.seed, None
        if method.selector in (None, "gate"):
            identity = Identity.of(model.config, tokenizer, model)
            self.gate = _gate_for(method, identity, adapter_of(model))
            if self.gate is None:
                warnings.warn(
                    f"No gate fits {identity.name}, so partrep selects by surprisal. "
                    + _how_to_train(identity),
                    stacklevel=2,
                )
        self._name = method.selector or ("gate" if self.gate else "surprisal")
        self.label = self.gate.checksum if self.gate else self._name
        """Selectors of one label can go on from each other's scores."""
        self.wanted = CaptureSpec(
            layers=(self.gate.layer,) if self.gate else (),
            losses=self._name in ("surprisal", "low-loss"),
            attention=self._name == "attention",
        )

    def scores(
        self,
        prefill_start: PrefillStart,
        ids: list[int],
        start: int,
        earlier: Scores | None,
        last: bool = False,
    ) -> Scores:
        """Score `ids` from `start` on. `earlier` has the scores of the tokens already cached."""
        if self._name == "random":
            return self._random(ids)
        # A token's loss comes from the one before it, so that one must pass too.
        reuse = len(earlier.values) if earlier else max(0, start - 1)
        seen = prefill_start(ids, self.wanted, min(reuse, len(ids) - 1), last)
        if earlier is None or seen.first != len(earlier.values):
            earlier = Scores(torch.zeros(seen.first))
        if seen.attention is not None:
            seen.attention[: seen.first] += earlier.values
            return Scores(seen.attention)
        values = torch.cat([earlier.values, self._of_passed(seen, ids, earlier)])
        values[0] = -torch.inf  # Nothing predicts the first token.
        return Scores(values, seen.next_losses)

    def _random(self, ids: list[int]) -> Scores:
        seed = zlib.crc32(f"{self._seed} {ids}".encode())
        return Scores(torch.rand(len(ids), generator=torch.Generator().manual_seed(seed)))

    def _of_passed(self, seen: Activations, ids: list[int], earlier: Scores) -> Tensor:
        if self.gate is not None:
            states = seen.states[self.gate.layer]
            # The gate never saw a first token's state, which is huge, and would sway the others'.
            skipped = int(seen.first == 0 and len(states) > 1)
            return torch.cat([torch.zeros(skipped), self.gate.logits(states[skipped:])])
        assert seen.losses is not None
        first = 0.0 if earlier.next_losses is None else float(earlier.next_losses[ids[seen.first]])
        losses = torch.cat([torch.tensor([first]), seen.losses])
        return -losses if self._name == "low-loss" else losses
