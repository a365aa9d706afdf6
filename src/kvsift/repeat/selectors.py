"""PartRep's selectors, which score each token by how much it deserves repeating."""

import shlex
import warnings
import zlib
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.engine.model import Model
from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.gate.file import Gate, candidates, load, with_checksum
from kvsift.identity.gate_search import announce
from kvsift.identity.model import Identity
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.repeat.methods import Method, PartRep
from kvsift.repeat.own_selector import OwnSelector


@dataclass(frozen=True)
class Scores:
    values: Tensor
    """[tokens]: a score for each position of the prompt. The highest are repeated."""
    next_losses: Tensor | None = None
    """[vocabulary]: the loss of whatever token comes next."""


def require_gate(method: PartRep, model: Identity) -> None:
    """Raises if the method's gate does not fit the model, or if it needs one and none fits."""
    if method.gate is not None:
        load(str(method.gate)).require_fits(model)
    elif method.selector == "gate" and candidates(model, None).best() is None:
        raise KvsiftError(_no_gate(model))


def with_gate_of(method: Method, label: str | None) -> Method:
    """Returns the method with the gate whose checksum is `label`, unless it names a gate.

    A saved document thus keeps its gate after a better one has been trained.
    """
    options = method.partrep
    if label is None or options is None or options.gate or options.selector not in (None, "gate"):
        return method
    gate = with_checksum(label)
    return method if gate is None else replace(options, gate=gate.source)


def _gate_for(method: PartRep, model: Identity, adapter: str | None) -> Gate | None:
    """Returns the method's gate, or None if no gate fits and the method can do without."""
    if method.gate is not None:
        named = load(str(method.gate))
        named.require_fits(model)
        announce(named)
        return named
    if (gate := candidates(model, adapter).choose()) is None:
        if method.selector == "gate":
            raise KvsiftError(_no_gate(model))
        warnings.warn(_no_gate(model, ", so partrep selects by surprisal"), stacklevel=3)
    return gate


def _no_gate(model: Identity, consequence: str = "") -> str:
    command = f"kvsift gate train CORPUS --model {shlex.quote(model.name)}"
    return f"No gate fits {model.name}{consequence}. Train one with: {command}"


class Selector:
    def __init__(self, method: PartRep, model: Model) -> None:
        self._seed, self.gate = method.seed, None
        if method.selector in (None, "gate"):
            self.gate = _gate_for(method, model.identity(), model.adapter)
        self._name = str(method.selector or ("gate" if self.gate else "surprisal"))
        self.label = self.gate.checksum if self.gate else self._name
        """Selectors with the same label can extend each other's scores."""
        self.capture: CaptureSpec | None = None
        self._own, self._tokenizer = None, model.prompts.tokenizer
        if method.has_own_selector:
            self._own = OwnSelector(method.selector, model.identity().layers)
            self.label, self.capture = self._own.label, self._own.capture
        elif self._name != "random":
            self.capture = CaptureSpec(
                layers=(self.gate.layer,) if self.gate else (),
                losses=self._name in ("surprisal", "low-loss"),
                attention=self._name == "attention",
            )

    def preview(self, ids: list[int], start: int, earlier: Scores | None) -> Prompt | None:
        """Returns the partial prompt whose activations score `ids` from `start` on."""
        if self.capture is None:
            return None
        # A token's loss comes from the token before it, so that one must be prefilled too.
        reused = min(len(earlier.values) if earlier else max(0, start - 1), len(ids) - 1)
        return Prompt(ids, is_partial=True, capture=self.capture, max_cached_tokens=reused)

    def scores(
        self,
        ids: list[int],
        activations: Activations | None,
        earlier: Scores | None,
        start: int = 0,
    ) -> Scores:
        """Scores `ids`, of which none before `start` can be picked.

        `earlier` has the scores of the tokens that were already cached.
        """
        if self._own and self.capture is None:
            return Scores(F.pad(self._own.scores(ids, start, self._tokenizer, {}), (start, 0)))
        if self._name == "random":
            seed = zlib.crc32(f"{self._seed} {ids}".encode())
            return Scores(torch.rand(len(ids), generator=torch.Generator().manual_seed(seed)))
        assert activations is not None
        if earlier is None or activations.first != len(earlier.values):
            earlier = Scores(torch.zeros(activations.first))
        if self._own:
            return self._own_scores(self._own, ids, activations, earlier, start)
        if self._name == "attention" and activations.attention is not None:
            cached = F.pad(earlier.values, (0, len(ids) - activations.first))
            return Scores(activations.attention + cached)
        values = torch.cat([earlier.values, self._new_scores(activations, ids, earlier)])
        values[0] = -torch.inf  # Nothing predicts the first token.
        return Scores(values, activations.next_losses)

    def _new_scores(self, activations: Activations, ids: list[int], earlier: Scores) -> Tensor:
        if self.gate is not None:
            states = activations.states[self.gate.layer]
            # The first token's state is huge. The gate was not trained on it, so it is left out.
            skipped = int(activations.first == 0 and len(states) > 1)
            return torch.cat([torch.zeros(skipped), self.gate.logits(states[skipped:])])
        losses = _new_losses(activations, ids, earlier)
        return -losses if self._name == "low-loss" else losses

    def _own_scores(
        self,
        selector: OwnSelector,
        ids: list[int],
        activations: Activations,
        earlier: Scores,
        start: int,
    ) -> Scores:
        # What precedes `start` is left out, so that scores do not depend on how much was cached.
        first, spec = max(start, activations.first), selector.capture or CaptureSpec()
        skipped, needed = first - activations.first, dict[str, Any]()
        if spec.losses:
            needed["losses"] = _new_losses(activations, ids, earlier)[skipped:]
        if spec.attention and activations.attention is not None:
            needed["attention"] = activations.attention[first:]
        if spec.layers:
            states = activations.states
            needed["states"] = {n: states[n][skipped:].float().cpu() for n in spec.layers}
        new = F.pad(selector.scores(ids, first, self._tokenizer, needed), (skipped, 0))
        return Scores(torch.cat([earlier.values, new]), activations.next_losses)


def _new_losses(activations: Activations, ids: list[int], earlier: Scores) -> Tensor:
    """Returns the loss of each token that was not cached, including the first of them."""
    assert activations.losses is not None
    token = ids[activations.first]
    first = 0.0 if earlier.next_losses is None else float(earlier.next_losses[token])
    return torch.cat([torch.tensor([first]), activations.losses])
