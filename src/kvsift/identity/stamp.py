"""Noticing that a model is no longer the one that filled a cache which is still in memory."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kvsift.errors import KvsiftError
from kvsift.identity.settings import changed_setting, settings_of
from kvsift.identity.weights import AdapterUse, Weights
from kvsift.models.running import running
from kvsift.models.state import ModelState

_SAMPLED_NUMBERS = 8
# Finding a model's weights is the slow part, so they are kept until its modules change.
_found: WeakKeyDictionary[nn.Module, tuple[ModelState, Weights]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Stamp:
    """A model's adapters, settings and a sample of its weights, cheap enough for each question."""

    uses: list[AdapterUse]
    adapter: Tensor
    base: Tensor
    settings: dict[str, Any]

    @classmethod
    def of(cls, model: Any) -> "Stamp":
        with running(model):
            if model not in _found or _found[model][0].changed():
                _found[model] = ModelState(model), Weights.of(model)
            weights, settings = _found[model][1], settings_of(model.config)
            return cls(weights.uses, _sample(weights.adapter), _sample(weights.base), settings)

    def require_current(self, model: Any, holder: str) -> None:
        """Refuses a model that has changed. `holder` is the word for what holds the cache."""
        if change := self._change(model):
            raise KvsiftError(
                f"The model has changed since it read this {holder}: it had {change}. "
                f"Change it back, or start a new {holder}."
            )

    def _change(self, model: Any) -> str | None:
        now = Stamp.of(model)
        if self.uses != now.uses:
            return _adapter_change(self.uses, now.uses)
        if not _same(self.adapter, now.adapter):
            return f"other weights in {_named(self.uses)}"
        if not _same(self.base, now.base):
            return "other weights, as before training or merging an adapter"
        if self.settings != now.settings:
            return changed_setting(self.settings, model.config)
        return None


def _adapter_change(before: list[AdapterUse], now: list[AdapterUse]) -> str:
    if _named(before) != _named(now):
        return f"{_named(before)}, not {_named(now)}"
    for earlier, later in zip(before, now, strict=False):
        if earlier.name == later.name and earlier.scale != later.scale:
            return f"the adapter {earlier.name!r} at scale {earlier.scale}, not {later.scale}"
    return f"{_named(before)} in other layers"


def _named(uses: list[AdapterUse]) -> str:
    distinct = sorted({(use.name, use.is_merged) for use in uses})
    names = (f"the {'merged ' * is_merged}adapter {name!r}" for name, is_merged in distinct)
    return " and ".join(names) or "no adapter"


def _sample(weights: list[Tensor]) -> Tensor:
    """Returns each weight's first few numbers. Merging and training change nearly all of them."""
    groups = defaultdict(list)  # A GPU is then waited for once, and not once for each weight.
    for weight in weights:
        if weight.ndim and weight.numel():
            start = weight[(0,) * (weight.ndim - 1) + (slice(_SAMPLED_NUMBERS),)]
            groups[weight.device, weight.dtype].append(start)
    copies = (torch.cat(starts).float().cpu() for starts in groups.values())
    return torch.cat([torch.zeros(0), *copies])


def _same(before: Tensor, now: Tensor) -> bool:
    # The tolerance is for float32's rounding when an adapter is merged and unmerged.
    return before.shape == now.shape and torch.allclose(before, now, 1e-6, 1e-7, equal_nan=True)
