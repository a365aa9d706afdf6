"""Detects that a model has changed since it filled a KV cache that is still in memory."""

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kvsift.errors import KvsiftError
from kvsift.identity.settings import changed_setting, settings_of
from kvsift.identity.weights import AdapterUse, Weights
from kvsift.models.running import running
from kvsift.models.state import ModelState

_SAMPLED_VALUES = 8
# Listing a model's weights is slow, so the list is cached until its modules change.
_weights_cache: WeakKeyDictionary[nn.Module, tuple[ModelState, Weights]] = WeakKeyDictionary()


class Stamp:
    """A model's adapters, settings and sampled weights, cheap enough to check on every question."""

    def __init__(self, model: Any) -> None:
        with running(model):
            if model not in _weights_cache or _weights_cache[model][0].changed():
                _weights_cache[model] = ModelState(model), Weights(model)
            weights = _weights_cache[model][1]
            self.adapter, self.base = _sample(weights.adapter), _sample(weights.base)
            self.model, self.uses, self.settings = model, weights.uses, settings_of(model.config)

    def require_current(self, holder: str) -> None:
        """Raises if the model has changed. `holder` names the cache's owner in the message."""
        if change := self._change(Stamp(self.model)):
            raise KvsiftError(
                f"The model has changed since it read this {holder}: it had {change}. "
                f"Change it back, or start a new {holder}."
            )

    def _change(self, now: "Stamp") -> str | None:
        if self.uses != now.uses:
            return _adapter_change(self.uses, now.uses)
        if not _same(self.adapter, now.adapter):
            return f"other weights in {_describe_adapters(self.uses)}"
        if not _same(self.base, now.base):
            return "other weights, as before training or merging an adapter"
        if self.settings != now.settings:
            return changed_setting(self.settings, self.model.config)
        return None


def _adapter_change(before: list[AdapterUse], now: list[AdapterUse]) -> str:
    if _describe_adapters(before) != _describe_adapters(now):
        return f"{_describe_adapters(before)}, not {_describe_adapters(now)}"
    for earlier, later in zip(before, now, strict=False):
        if earlier.name == later.name and earlier.scale != later.scale:
            return f"the adapter {earlier.name!r} at scale {earlier.scale}, not {later.scale}"
    return f"{_describe_adapters(before)} in other layers"


def _describe_adapters(uses: list[AdapterUse]) -> str:
    distinct = sorted({(use.name, use.is_merged) for use in uses})
    names = (f"the {'merged ' * is_merged}adapter {name!r}" for name, is_merged in distinct)
    return " and ".join(names) or "no adapter"


def _sample(weights: list[Tensor]) -> Tensor:
    """Returns each weight's first few values. Merging and training change nearly all of them."""
    groups = defaultdict(list)  # Grouping synchronises a GPU once, and not once for each weight.
    for weight in weights:
        if weight.ndim and weight.numel():
            start = weight[(0,) * (weight.ndim - 1) + (slice(_SAMPLED_VALUES),)]
            groups[weight.device, weight.dtype].append(start)
    copies = (torch.cat(starts).float().cpu() for starts in groups.values())
    return torch.cat([torch.zeros(0), *copies])


def _same(before: Tensor, now: Tensor) -> bool:
    # The tolerance is for float32's rounding when an adapter is merged and unmerged.
    return before.shape == now.shape and torch.allclose(before, now, 1e-6, 1e-7, equal_nan=True)
